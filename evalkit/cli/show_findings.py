"""The findings of `evalkit show` as text for a terminal. Quoted text has its control characters spelt out."""

import shlex

from evalkit.cli.layout import block, diverging_token, grid
from evalkit.diagnosis.findings import Failure, Findings, HardToken
from evalkit.records.paired import grade_of
from evalkit.report.table import one_line
from evalkit.units import format_length

_MOST_CHARACTERS = 200


def _quoted(text: str) -> str:
    return repr(text[:_MOST_CHARACTERS]) + "..." * (len(text) > _MOST_CHARACTERS)


def _documents(found: Findings) -> list[str]:
    is_pair = len(found.documents[0].bits_per_byte) == 2
    rows = [
        [one_line(each.name or str(each.number)), f"{each.bytes:,}", *(f"{bits:.4f}" for bits in each.bits_per_byte)]
        + [f"{each.bits_per_byte[-1] - each.bits_per_byte[0]:+.4f}"] * is_pair
        for each in found.documents
    ]
    heading = "The documents where B loses most, in bits a byte:" if is_pair else "The hardest documents:"
    return [heading, *grid(rows, ["document", "bytes", *(["A", "B", "B - A"] if is_pair else ["bits a byte"])])]


def _token(token: HardToken) -> list[str]:
    losses = " to ".join(f"{loss:.2f}" for loss in token.losses)
    sides = ["it"] if len(token.losses) == 1 else ["A", "B"]
    expected = "".join(f", {side} expected {text!r}" for side, text in zip(sides, token.expected, strict=False))
    before, text, after = (repr(part)[1:-1] for part in (token.before, token.token, token.after))
    place = f"{one_line(token.document_name)}, line {token.line}"
    return [f"  {losses} nats for {token.token!r}{expected} ({place})", f"      {before}>>>{text}<<<{after}"]


def _spans(found: Findings) -> list[str]:
    rows = [
        [one_line(span.document_name or str(span.document)), span.start, *(f"{n:.3f}" for n in span.losses.values())]
        for span in found.spans
    ]
    table = grid(rows, ["document", "token", *map(format_length, found.spans[0].losses)])
    return ["The spans that lose most at the longest context against their own best, in nats a token:", *table]


def _failure(failure: Failure) -> list[str]:
    trial, grade = failure.trial, grade_of(failure.trial)
    outcome = f"partly right, {100 * grade:.0f}" if grade else trial.outcome
    cell = f"{failure.row} at {format_length(failure.ctx)}, which scores {100 * failure.score:.0f}"
    return [
        one_line(f"  {cell}: {outcome} (--show-prompt {shlex.quote(failure.prompt)})"),
        f"      wanted  {', '.join(map(_quoted, trial.expected))}",
        f"      thought {_quoted(trial.thought)}" if trial.thought else "",
        f"      replied {_quoted(trial.answer)}",
    ]


def findings(found: Findings) -> str:
    lines = _documents(found) if found.documents else _spans(found) if found.spans else []
    if found.tokens:
        lines.append("The worst tokens:" if len(found.tokens[0].losses) == 1 else "The tokens where B loses most:")
        lines += [line for token in found.tokens for line in _token(token)]
    if found.diverging:
        lines += ["Tokens that differ most:", *map(diverging_token, found.diverging)]
    if found.trials:
        some = " From the worst cells:" if len(found.failures) < found.failed else ""
        lines.append(f"{found.failed:,} of {found.trials:,} replies fell short.{some}")
        lines += [line for failure in found.failures for line in _failure(failure)]
    return block(one_line(found.title), [*lines, *map(one_line, found.notes)])
