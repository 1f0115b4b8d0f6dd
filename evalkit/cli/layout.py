"""What every result's text is made of."""

from typing import Any

lazy from tabulate import tabulate

from evalkit.records.schema import PRECISION_LABELS, ModelFacts, Settings, TokenGap
from evalkit.report.describe import extension


def set_up(settings: Settings, model: ModelFacts | None = None) -> str:
    parts = [f"BOS {'yes' if settings.bos else 'no'}", PRECISION_LABELS[settings.dtype]]
    return ", ".join(parts if settings.is_unchanged else [*parts, extension(settings, model)])


def grid(rows: list[list[Any]], headers: list[str], side: str = "right") -> list[str]:
    return tabulate(rows, headers, disable_numparse=True, stralign=side, preserve_whitespace=True).splitlines()


def block(title: str, lines: list[str]) -> str:
    return "\n  ".join([title, *filter(None, lines)])


def past_trained(settings: Settings, ctx: int) -> str:
    past = settings.is_unpatched_past_trained(ctx)
    return f"Unpatched, and past its trained length of {settings.trained_ctx}." if past else ""


def loss(nats: float | None, width: int = 6) -> str:
    """The right answer's, after a score. A server gives none."""
    return "" if nats is None else f" {nats:{width}.1f}"


def diverging_token(gap: TokenGap) -> str:
    place = f"in {gap.document_name or gap.document!r}: {gap.context!r} then {gap.token!r}"
    return f"  KL {gap.kl:.3f}, loss {gap.first:.2f} to {gap.second:.2f}, {place}"
