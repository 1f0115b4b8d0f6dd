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
from evalkit.kernels.attention import Attended, CausalWindow, attend, attend_to_all, attend_where, merge
from evalkit.kernels.bands import AttentionCall, Band, Bands
from evalkit.kernels.cache import KeyValueCache, LayerCache
from evalkit.kernels.eviction import kept_mask
from evalkit.kernels.forms import Form, Held, forms_of, kernel_dtype, prepared, reach_of, with_centre
from evalkit.kernels.operators import upload

_FORGOTTEN = -1


class _Sight(NamedTuple):
    """What one pass's tokens see within one band. Ranges are of the trunk's positions."""

    by_all: range
    by_some: tuple[range, ...]  # Where a window begins or ends, which differs from token to token.
    mask: Tensor | None  # [tokens, the keys of `by_some` and then the branches']. None if it shows none.


class Branches:
    """Their keys and values lie in slots, in the order in which they came, whatever their branch."""

    def __init__(self, trunk: KeyValueCache) -> None:
        self.trunk = trunk
        self._owners, self._positions = np.empty(0, int), np.empty(0, int)  # For each slot.
        self._stored: dict[tuple[int, str], Tensor] = {}  # By the attention call, and what the tensor holds.
        self._sights: dict[tuple[Band, torch.device], _Sight] = {}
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

    def next_layer(self, layer: int | None) -> BranchLayer:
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
        if (key := (band, device)) not in self._sights:
            self._sights[key] = self._find_sight(*key)
        return self._sights[key]

    def _find_sight(self, band: Band, device: torch.device) -> _Sight:
        spans, length = list(map(band.keys_of, self.new_positions)), self.trunk.length
        starts, stops = np.array([(span.start, span.stop) for span in spans]).T[..., None]
        by_any = range(starts.min(), min(length, stops.max()))
        by_all = range(starts.max(), min(length, stops.min()))
        edges = (range(by_any.start, by_all.start), range(by_all.stop, by_any.stop)) if by_all else (by_any,)
        by_some = tuple(filter(None, edges))

        keys = np.concatenate([*by_some, self._positions])
        sees = (starts <= keys) & (keys < stops)
        sees[:, -len(self._owners) :] &= self._owners[-self.rows :, None] == self._owners
        return _Sight(by_all, by_some, upload(torch.from_numpy(sees), device) if sees.any() else None)


@dataclass(frozen=True)
class BranchLayer:
    """One attention call's part of some branches and their trunk."""

    branches: Branches
    trunk: LayerCache

    def extend(self, name: str, new: Tensor, reach: int | None, sinks: int | None) -> tuple[Held, Tensor]:
        """Stores the new tokens. Gives what they may see of the trunk, and all the tokens of the branches."""
        stop = min(self.trunk.length, sinks or self.trunk.length)
        trunk = self.trunk.extend(name, new[:, :, :0], reach, stop, sinks)
        return Held(trunk, stop - trunk.shape[2]), self.branches.extend((self.trunk.call, name), new)


def attend_from_branches(
    call: AttentionCall, bands_of: Bands, dtype: torch.dtype | None, cache: BranchLayer, is_evicted: bool
) -> Attended:
    """The call has one row, with the pass's tokens of all the branches. Its mask is that of the latest of them."""
    if call.mask.visible.allowed:
        raise EvalkitError("Branches need attention that goes by distance alone.")
    positions, dtype = cache.branches.new_positions, kernel_dtype(call, dtype)
    bands, held = bands_of(call.mask, max(positions) + 1), dict[Form, tuple[Held, Tensor]]()
    for number, (form, readers) in enumerate(forms_of(bands).items()):
        name = f"form {number}"
        new, centre = prepared(call.key if form.is_keys else call.value, positions, form, dtype, cache.trunk, name)
        trunk, own = cache.extend(name, new, reach_of(form, readers), form.sinks)
        held[form] = trunk._replace(centre=centre), own
    kept = cache.trunk.whole.kept[cache.trunk.call] if is_evicted else None

    results = []
    for band in bands:
        (keys, own_keys), (values, own_values) = (held[form] for form in Form.pair_of(band))
        by_all, by_some, mask = cache.branches.sight(band, call.query.device)
        query = band.move_queries(call.query, positions) if band.move_queries else call.query
        parts, narrowed = [], query.to(dtype)
        if by_all:
            arguments = narrowed, keys.at(by_all), values.at(by_all), call.scale, call.cap
            parts.append(
                attend_to_all(*arguments) if kept is None else attend_where(*arguments, [kept_mask(kept, by_all)])
            )
        if mask is not None:
            key, value = _after(keys, by_some, own_keys), _after(values, by_some, own_values)
            if kept is None or not by_some:
                parts.append(attend(narrowed, key, value, call.scale, _as_window(mask), call.cap))
            else:
                slots = range(cache.trunk.length, cache.trunk.length + own_keys.shape[2])
                masks = [mask, torch.cat([kept_mask(kept, span) for span in (*by_some, slots)], 3)]
                parts.append(attend_where(narrowed, key, value, call.scale, call.cap, masks))
        results += [with_centre(part, query, keys.centre, call.scale) for part in parts]
    return reduce(merge, results)


def _after(trunk: Held, spans: tuple[range, ...], own: Tensor) -> Tensor:
    return torch.cat([*map(trunk.at, spans), own], 2) if spans else own


def _as_window(mask: Tensor) -> CausalWindow:
    """No token sees a later slot than its own, so the kernels can leave those out."""
    return CausalWindow(mask.shape[1] - len(mask), None, lambda rows, keys: mask[None, None, rows, keys])
