"""`evalkit plan`: how a model would run within a budget, from its config alone."""

from collections.abc import Callable

from pydantic import BaseModel

from evalkit.backends.interface import Capability, Workload, resolve
from evalkit.backends.local.backend import choose_dtype
from evalkit.errors import EvalkitError
from evalkit.host import Limit
from evalkit.methods import parse_methods
from evalkit.methods.interface import Target
from evalkit.models.saved import find_saved
from evalkit.models.spec import default_ctx
from evalkit.options import Dtype, PlanOptions

_TOKENIZER_BYTES_EACH = 900  # A loaded tokenizer's memory for each entry of its vocabulary.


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


def preview(model: str, asked: PlanOptions, host_bytes: Callable[[int], int]) -> PlanReport:
    """`host_bytes` gives the memory for the text and the results, at a context length."""
    if len(asked.extend) != 1:
        raise EvalkitError("A plan is for one extension. Give --extend once.")
    method, saved = parse_methods(asked.extend)[0], find_saved(model, asked.revision)

    from evalkit.backends.local import devices
    from evalkit.backends.local.engine import Allowance, expected_footprint
    from evalkit.backends.local.memory.planner import fitting_plans
    from evalkit.models.checkpoint import Checkpoint
    from evalkit.models.facts import read_facts
    from evalkit.models.limits import text_config

    source = Checkpoint(saved, asked.trust_remote_code)
    facts = read_facts(source.structure, None)
    ctx = asked.ctx or default_ctx(facts, asked)
    target = Target(ctx, asked.trained_ctx or facts.trained_ctx, facts.rope, facts.sliding_window)
    set_up = resolve(facts, target, method, choose_dtype(facts, asked), "auto")
    settings, imagined = set_up.settings, asked.device and asked.memory
    chosen = devices.parse_devices(asked.device) if asked.device and imagined else devices.choose_devices(asked.device)
    limit = Limit(asked.memory, "--memory") if asked.memory else devices.memory_limit(chosen, None)
    baseline = devices.CUDA_OVERHEAD if chosen[0].type == "cuda" else 0
    if chosen[0].type == "cpu":
        tokenizer_bytes = _TOKENIZER_BYTES_EACH * text_config(source.structure).vocab_size
        baseline = devices.used_bytes(chosen[0]) + tokenizer_bytes + host_bytes(ctx)

    workload = Workload(set_up, frozenset([Capability.SCORE]), ctx, asked.memory, host_bytes=0)
    footprint = expected_footprint(source, workload, Allowance(chosen, baseline))
    best = fitting_plans(footprint, settings.dtype, chosen, limit)[0]
    return PlanReport(
        model=saved.public_name,
        parameters=facts.parameters,
        ctx=ctx,
        dtype=settings.dtype,
        extension=settings.extension.title,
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
