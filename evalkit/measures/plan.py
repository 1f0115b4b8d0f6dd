"""`evalkit plan`: how a model would run within a budget, from its config alone."""

from typing import Any

from pydantic import BaseModel

from evalkit.errors import EvalkitError
from evalkit.extend.choice import parse_extension
from evalkit.host import Limit
from evalkit.measures.budget import ROUND_TOKENS, ROUND_WINDOWS, for_jobs
from evalkit.measures.subject import default_ctx, resolve_settings
from evalkit.models.saved import find_saved
from evalkit.options import Dtype, PlanOptions
from evalkit.units import MIB

# A loaded tokenizer's memory for each entry of its vocabulary.
_TOKENIZER_BYTES_EACH = 900
_TEXT_BYTES = 40 * MIB  # For a text like WikiText, whose documents are articles.


class PlanReport(BaseModel):
    model: str
    parameters: int
    ctx: int
    dtype: Dtype
    extension: str
    device: str
    step: str
    batch_tokens: int
    head_tile: tuple[int, int]
    slice_tokens: int
    widen_on_use: bool
    streamed_layers: int
    predicted_peak_bytes: int
    memory_budget_bytes: int


def plan(model: Any, **options: Any) -> PlanReport:
    """The plan that `score` would choose, and its peak. With `memory` given, the device need not be here."""
    asked = PlanOptions.parse(options)
    if len(asked.extend) != 1:
        raise EvalkitError("A plan is for one extension. Give --extend once.")
    extension, saved = parse_extension(asked.extend[0]), find_saved(str(model), asked.revision)
    from evalkit.engine import devices
    from evalkit.engine.engine import Request, expected_footprint
    from evalkit.engine.planner import fitting_plans
    from evalkit.models.checkpoint import Checkpoint
    from evalkit.models.limits import read_facts, text_config

    source = Checkpoint(saved, asked.trust_remote_code)
    facts = read_facts(source.structure, None)
    ctx = asked.ctx or default_ctx(facts, asked)
    settings = resolve_settings(facts, asked, extension, ctx, "auto")
    imagined = asked.device and asked.memory
    chosen = devices.parse_devices(asked.device) if asked.device and imagined else devices.choose_devices(asked.device)
    limit = Limit(asked.memory, "--memory") if asked.memory else devices.memory_limit(chosen, None)
    baseline = devices.CUDA_OVERHEAD if chosen[0].type == "cuda" else 0
    if chosen[0].type == "cpu":
        baseline = devices.used_bytes(chosen[0]) + _TOKENIZER_BYTES_EACH * text_config(source.structure).vocab_size
        baseline += for_jobs(ROUND_TOKENS + ctx, ROUND_WINDOWS) + _TEXT_BYTES
    footprint = expected_footprint(source, Request(settings, ctx, ctx, chosen, asked.memory, baseline))
    best = fitting_plans(footprint, settings.dtype, chosen, limit)[0]
    return PlanReport(
        model=saved.public_name,
        parameters=facts.parameters,
        ctx=ctx,
        dtype=settings.dtype,
        extension=str(settings.extension),
        device=",".join(map(str, chosen)),
        step=best.step,
        batch_tokens=max(ctx, best.batch_tokens),
        head_tile=(best.head_rows, best.head_columns),
        slice_tokens=best.slice_tokens,
        widen_on_use=best.widen_on_use,
        streamed_layers=best.streamed_layers,
        predicted_peak_bytes=footprint.peak(best),
        memory_budget_bytes=limit.bytes,
    )
