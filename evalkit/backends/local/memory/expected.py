"""What a run is expected to need, from the model's config and before any weight is read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from evalkit.backends.interface import Capability, SetUp, Workload
from evalkit.backends.local import devices
from evalkit.backends.local.body import FastPaths
from evalkit.backends.local.head import LogitTransform, head_name
from evalkit.backends.local.memory.estimate import Footprint
from evalkit.backends.local.memory.shape import Shape, Track
from evalkit.backends.local.patches import foreign_code
from evalkit.kernels.bands import with_rounding
from evalkit.kernels.forms import forms_of, reach_of
from evalkit.kernels.interface import has_users_attention
from evalkit.methods.interface import Method
from evalkit.models.checkpoint import Checkpoint
from evalkit.models.internals import takes_custom_attention
from evalkit.models.limits import picks_keys, sliding_window
from evalkit.models.live import LiveModel
from evalkit.models.rope import frequency_class
from evalkit.models.weights import Storage

Source = Checkpoint | LiveModel
_SHARE_OF_HOST = 0.8  # Of the host's free memory, so much may be pinned for a GPU's caches and weights.


@dataclass(frozen=True)
class Allowance:
    """Where a model is to run, and how many bytes there are not its to use."""

    devices: tuple[torch.device, ...]
    baseline: int = 0  # What the process held before the command's first run.
    reserved: int = 0  # What the measure, or a second model, will need.
    dropped: tuple[str, ...] = ()  # The device that was wanted, with the reason, if this is the CPU in its place.


def expected_footprint(source: Source, workload: Workload, allowance: Allowance, fetch: bool = False) -> Footprint:
    """Before any weight is read, and so supposing that every fast path that is tried will hold."""
    structure, method = source.structure, workload.set_up.method
    cache, rounded_to = workload.set_up.treatment.cache, workload.set_up.treatment.weights
    rounding = cache.rounding()
    shape, storage, baseline = Shape.of(structure), source.storage(fetch), allowance.baseline + allowance.reserved
    if method.needs_weights:  # It is given a whole F32 copy.
        baseline, storage = baseline + 4 * shape.total, Storage(torch.float32, False, allowance.devices[0])
    attention = takes_custom_attention(structure) and not has_users_attention(structure)
    hoped = FastPaths(head_name(structure) is not None, LogitTransform(), attention=attention, fuses=True, batches=True)
    generates = Capability.GENERATE in workload.needs
    longest, cached = workload.piece or workload.longest, workload.longest if workload.piece or generates else 0
    # A budget that is named must do, so evalkit's cache and chunks are counted on only where they are sure to hold.
    if cached and attention and not (shape.has_state or method.adds_users_code or _is_unusual(structure)):
        hoped = replace(hoped, stores_keys=not shape.expanded, decodes_together=not shape.expanded, chunks=True)
        hoped = replace(hoped, branches=hoped.decodes_together and workload.shares_haystacks)
    if (method.replaces_attention or rounding) and not shape.expanded:
        shape = replace(shape, tracks=tuple(_tracks_under(workload.set_up, shape, sliding_window(structure))))
    footprint = Footprint(shape, storage, hoped, baseline, longest, method.replaces_attention, cached, generates)
    footprint = replace(footprint, rounds_weights=bool(rounded_to), rounds_keys=bool(rounding), evicts=cache.evicts)
    if allowance.devices[0].type == "cuda" and torch.cuda.is_available():
        to_load = 0 if storage.on_disk or storage.loaded_on else shape.total * storage.dtype.itemsize
        footprint = replace(footprint, host_room=_SHARE_OF_HOST * (devices.host_room() - to_load))
    return with_fast_paths(footprint, hoped, structure, method)


def _tracks_under(set_up: SetUp[Any], shape: Shape, shared_window: int | None) -> Iterator[Track]:
    """A method lifts a window that every layer has. It or the cache may keep keys and values in several forms."""
    method, trained = set_up.method, set_up.settings.trained_ctx
    is_lifted = method.replaces_attention and shared_window and trained and shared_window <= trained
    for keys, values in zip(shape.tracks[::2], shape.tracks[1::2], strict=True):
        bands = method.expected_bands(None if is_lifted else keys.reach, shared_window if is_lifted else trained)
        for form, readers in forms_of(with_rounding(bands, set_up.treatment.cache.rounding())).items():
            yield (keys if form.is_keys else values)._replace(reach=reach_of(form, readers), sinks=form.sinks)
            yield from [keys._replace(reach=form.group)] * (form.group > 1)


def with_fast_paths(footprint: Footprint, fast_paths: FastPaths, model: nn.Module, method: Method) -> Footprint:
    """Where RoPE depends on the input's length, a prompt must be read in one pass and decoded by itself."""
    if not footprint.generates or method.varies_with_length or frequency_class(model, footprint.longest):
        fast_paths = replace(fast_paths, chunks=False, decodes_together=False, branches=False)
    keeps_f32 = footprint.shape.caps_scores  # See `kernels.forms.kernel_dtype`.
    return replace(footprint, fast_paths=fast_paths, narrows_cache=fast_paths.stores_keys and not keeps_f32)


def _is_unusual(model: nn.Module) -> bool:
    return picks_keys(model) or foreign_code(model) is not None
