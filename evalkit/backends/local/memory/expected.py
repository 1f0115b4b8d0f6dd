"""What a run is expected to need, from the model's config and before any weight is read."""

from dataclasses import dataclass, replace

import torch
from torch import nn

from evalkit.backends.interface import Capability, Workload
from evalkit.backends.local import devices
from evalkit.backends.local.body import FastPaths
from evalkit.backends.local.head import LogitTransform, head_name
from evalkit.backends.local.memory.estimate import Footprint
from evalkit.backends.local.memory.shape import Shape
from evalkit.backends.local.patches import foreign_code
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
    shape, storage, baseline = Shape.of(structure), source.storage(fetch), allowance.baseline + allowance.reserved
    if method.needs_weights:  # It is given a whole F32 copy.
        baseline, storage = baseline + 4 * shape.total, Storage(torch.float32, False, allowance.devices[0])
    attention = takes_custom_attention(structure) and not has_users_attention(structure)
    hoped = FastPaths(head_name(structure) is not None, LogitTransform(), attention=attention, fuses=True, batches=True)
    generates = Capability.GENERATE in workload.needs
    longest, cached = workload.piece or workload.longest, workload.longest if workload.piece or generates else 0
    # A budget that is named must do, so evalkit's cache and chunks are counted on only where they are sure to hold.
    if cached and attention and not (shape.has_state or method.is_users or _is_unusual(structure)):
        hoped = replace(hoped, stores_keys=not shape.expanded, decodes_together=not shape.expanded, chunks=True)
        hoped = replace(hoped, branches=hoped.decodes_together and workload.shares_haystacks)
    if method.replaces_attention:  # It lifts a window that every layer has, and may keep the near keys twice.
        tracks = [track._replace(reach=None) if sliding_window(structure) else track for track in shape.tracks]
        near = [track._replace(reach=method.near_keys) for track in tracks[::2] if method.near_keys and not track.reach]
        shape = replace(shape, tracks=(*tracks, *near))
    footprint = Footprint(shape, storage, hoped, baseline, longest, method.replaces_attention, cached, generates)
    if allowance.devices[0].type == "cuda" and torch.cuda.is_available():
        to_load = 0 if storage.on_disk or storage.loaded_on else shape.total * storage.dtype.itemsize
        footprint = replace(footprint, host_room=_SHARE_OF_HOST * (devices.host_room() - to_load))
    return with_fast_paths(footprint, hoped, structure, method)


def with_fast_paths(footprint: Footprint, fast_paths: FastPaths, model: nn.Module, method: Method) -> Footprint:
    """Where RoPE depends on the input's length, a prompt must be read in one pass and decoded by itself."""
    if not footprint.generates or method.varies_with_length or frequency_class(model, footprint.longest):
        fast_paths = replace(fast_paths, chunks=False, decodes_together=False, branches=False)
    # A user's attender is given keys in F32, and so is attention with a cap.
    keeps_f32 = footprint.shape.caps_scores or (method.is_users and method.replaces_attention)
    return replace(footprint, fast_paths=fast_paths, narrows_cache=fast_paths.stores_keys and not keeps_f32)


def _is_unusual(model: nn.Module) -> bool:
    return picks_keys(model) or foreign_code(model) is not None
