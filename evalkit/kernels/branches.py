"""Many short continuations of one cached sequence, such as the questions on one haystack.

The sequence, or trunk, is stored once. The tokens of all its branches attend to it together, in one matrix product, and
then each attends to the earlier tokens of its own branch. The two results are merged as under one softmax.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import Attended, CausalWindow, attend, attend_to_all, merge
from evalkit.kernels.bands import AttentionCall, Band, Bands, kernel_dtype, prepare_keys, with_centre
from evalkit.kernels.cache import KeyValueCache, LayerCache
from evalkit.kernels.operators import upload

_FORGOTTEN = -1


class _Sight(NamedTuple):
    """What one pass's tokens see within one band. Ranges are of the trunk's positions."""

    by_all: range
    by_some: tuple[range, ...]  # Where a window begins or ends, which differs from token to token.
    visible: CausalWindow | None  # Over the keys of `by_some`, and after them the branches'. None if it shows none.


class Branches:
    """Their keys and values lie in slots, in the order in which they came, whatever their branch."""

    def __init__(self, trunk: KeyValueCache) -> None:
        self.trunk = trunk
        self._owners, self._positions = np.empty(0, int), np.empty(0, int)  # For each slot.
        self._stored: dict[tuple[int, str], Tensor] = {}  # By the attention call, and what the tensor holds.
        self._sights: dict[tuple[int, int | None, torch.device], _Sight] = {}
        self.rows = 0  # How many of the last slots belong to the next pass, which has a row for each.

    def add(self, branch: int, positions: range) -> None:
        """Put these tokens of a branch into the next pass. They replace any that it has at or after their place."""
        self.forget(branch, positions.start)
        self._owners = np.append(self._owners, [branch] * len(positions))
        self._positions = np.append(self._positions, positions)
        self.rows += len(positions)

    def forget(self, branch: int, start: int = 0) -> None:
        self._owners[(self._owners == branch) & (self._positions >= start)] = _FORGOTTEN

    @property
    def new_positions(self) -> Sequence[int]:
        return tuple(self._positions[-self.rows :].tolist())

    def next_layer(self, layer: int | None) -> "BranchLayer":
        return BranchLayer(self, self.trunk.next_layer(layer))

    def advance(self, tokens: int) -> None:
        """After a forward pass. Forgotten slots still cost attention, so they are dropped once they are many."""
        self.trunk.advance(0)
        self.rows, self._sights = 0, {}
        if len(kept := np.flatnonzero(self._owners != _FORGOTTEN)) < 0.75 * len(self._owners):
            self._owners, self._positions = self._owners[kept], self._positions[kept]
            devices = {stored.device for stored in self._stored.values()}
            slots = {device: upload(torch.from_numpy(kept), device) for device in devices}
            for key, stored in self._stored.items():
                self._stored[key] = stored.index_select(2, slots[stored.device])

    def extend(self, key: tuple[int, str], new: Tensor) -> Tensor:
        self._stored[key] = torch.cat([self._stored[key], new], 2) if key in self._stored else new.contiguous()
        return self._stored[key]

    def sight(self, band: Band, device: torch.device) -> _Sight:
        if (key := (band.start, band.stop, device)) not in self._sights:
            self._sights[key] = self._find_sight(*key)
        return self._sights[key]

    def _find_sight(self, start: int, stop: int | None, device: torch.device) -> _Sight:
        owners, positions = self._owners[-self.rows :, None], self._positions[-self.rows :, None]
        earliest, latest, reach = int(positions.min()), int(positions.max()), stop or 2**62
        first, last = max(0, earliest - reach + 1), min(self.trunk.length, latest - start + 1)
        by_all = range(max(0, latest - reach + 1), min(self.trunk.length, earliest - start + 1))
        edges = (range(first, by_all.start), range(by_all.stop, last)) if by_all else (range(first, last),)
        by_some = tuple(filter(None, edges))

        distances = positions - np.concatenate([*by_some, self._positions])
        sees = (start <= distances) & (distances < reach)
        sees[:, -len(self._owners) :] &= owners == self._owners
        if not sees.any():
            return _Sight(by_all, (), None)
        allowed = upload(torch.from_numpy(sees), device)[None, None]
        visible = CausalWindow(sees.shape[1] - self.rows, None, lambda rows, keys: allowed[:, :, rows, keys])
        return _Sight(by_all, by_some, visible)


@dataclass(frozen=True)
class BranchLayer:
    """One attention call's part of some branches and their trunk."""

    branches: Branches
    trunk: LayerCache

    def extend(self, name: str, new: Tensor, reach: int | None) -> tuple[Tensor, Tensor]:
        """Stores the new tokens. Gives the trunk's last tokens as far as `reach`, and all those of the branches."""
        return self.trunk.extend(name, new[:, :, :0], reach), self.branches.extend((self.trunk.call, name), new)


def attend_from_branches(
    call: AttentionCall, bands_of: Bands, dtype: torch.dtype | None, cache: BranchLayer
) -> Attended:
    """The call has one row, with the pass's tokens of all the branches. Its mask is that of the latest of them."""
    if call.mask.visible.allowed:
        raise EvalkitError("Branches need attention that goes by distance alone.")
    positions, length, dtype = cache.branches.new_positions, cache.trunk.length, kernel_dtype(call, dtype)
    bands = bands_of(call.mask, max(positions) + 1)
    values = cache.extend("values", call.value.to(dtype), bands[-1].stop)

    def of_trunk(held: Tensor, span: range) -> Tensor:
        first = length - held.shape[2]
        return held[:, :, span.start - first : span.stop - first]

    def with_edges(edges: tuple[range, ...], trunk: Tensor, own: Tensor) -> Tensor:
        return torch.cat([*(of_trunk(trunk, edge) for edge in edges), own], 2) if edges else own

    results = []
    for number, band in enumerate(bands):
        new_keys, centre = prepare_keys(call.key, positions, band, dtype, cache.trunk, name := f"keys {number}")
        keys, sight = cache.extend(name, new_keys, band.stop), cache.branches.sight(band, call.query.device)
        query = band.move_queries(call.query, positions) if band.move_queries else call.query
        parts, rounded = [], query.to(dtype)
        if sight.by_all:
            key, value = of_trunk(keys[0], sight.by_all), of_trunk(values[0], sight.by_all)
            parts.append(attend_to_all(rounded, key, value, call.scale, call.cap))
        if sight.visible:
            key, value = with_edges(sight.by_some, *keys), with_edges(sight.by_some, *values)
            parts.append(attend(rounded, key, value, call.scale, sight.visible, call.cap))
        results += [with_centre(part, query, centre, call.scale) for part in parts]
    return reduce(merge, results)
