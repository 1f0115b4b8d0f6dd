"""Keys and values in the forms that a layer's bands read. Each form is made once, and a cache keeps it that way."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evalkit.errors import EvalkitError
from evalkit.kernels.attention import Attended
from evalkit.kernels.bands import AttentionCall, Band, Move, Rounding
from evalkit.kernels.cache import LayerCache


class Form(NamedTuple):
    is_keys: bool
    move: Move | None = None
    rounding: Rounding | None = None
    sinks: int | None = None

    @classmethod
    def pair_of(cls, band: Band) -> tuple[Form, Form]:
        return cls(True, band.move_keys, band.rounding, band.sinks), cls(False, None, band.rounding, band.sinks)

    @property
    def group(self) -> int:
        """So many positions are rounded together."""
        return (self.is_keys and self.rounding and self.rounding.group) or 1


class Held(NamedTuple):
    """[batch, heads, positions, width] vectors, from position `first` on."""

    tensor: Tensor
    first: int
    centre: Tensor | None = None  # What was taken from every key.

    def at(self, positions: range) -> Tensor:
        return self.tensor[:, :, positions.start - self.first : positions.stop - self.first]

    def uncentred(self, positions: range) -> Tensor:
        """In F32."""
        return self.at(positions).float() + (0 if self.centre is None else self.centre)


def forms_of(bands: list[Band]) -> dict[Form, list[Band]]:
    """Each form, with the bands that read it."""
    forms: dict[Form, list[Band]] = {}
    for band in bands:
        for form in Form.pair_of(band):
            forms.setdefault(form, []).append(band)
    return forms


def reach_of(form: Form, readers: list[Band]) -> int | None:
    """How many of the latest tokens a cache must keep in this form; None for all.

    Keys that are rounded in groups need up to a group more, since an unfinished one is rounded again from its start.
    """
    reaches = [band.reach or 0 for band in readers]
    return max(reaches) + form.group - 1 if all(reaches) and not form.sinks else None


def kernel_dtype(call: AttentionCall, wanted: torch.dtype | None) -> torch.dtype:
    """Soft-capped attention keeps the queries' dtype.

    Keys lose their mean before they are narrowed (see `prepared`), which shifts all of a query's scores alike.
    Softmax ignores such a shift, but the cap's tanh does not.
    """
    return call.query.dtype if wanted is None or call.cap else wanted


def prepared(
    vectors: Tensor, positions: Sequence[int], form: Form, dtype: torch.dtype, cache: LayerCache | None, name: str
) -> tuple[Tensor, Tensor | None]:
    """The vectors in this form, and the centre that was taken from them. There may be more of them than `positions`.

    Some models' keys share a large part. Softmax ignores it, but in 16 bits it would leave no digits for the rest.
    """
    if form.rounding and positions:
        vectors = (form.rounding.keys if form.is_keys else form.rounding.values)(vectors)
    vectors = vectors[:, :, : len(positions)]
    vectors = form.move(vectors, positions) if form.move and positions else vectors
    if not form.is_keys or dtype.itemsize >= vectors.dtype.itemsize:
        return vectors.to(dtype), None
    centre = cache.centre(name, vectors) if cache else vectors.mean(2, keepdim=True)
    return (vectors - centre).to(dtype), centre


def with_centre(attended: Attended, query: Tensor, centre: Tensor | None, scale: float) -> Attended:
    """Ready to be merged. Within a band softmax ignores the centre, but its share against others depends on it."""
    output, log_sum = attended
    if centre is not None:
        shared = query.float().unflatten(1, (centre.shape[1], -1)) @ centre[:, :, None].float().mT
        log_sum = log_sum + scale * shared.flatten(1, 2)[..., 0]
    return Attended(output.to(query.dtype), log_sum)


def hold(call: AttentionCall, bands: list[Band], dtype: torch.dtype, cache: LayerCache | None) -> dict[Form, Held]:
    """All that the call's queries see. With `cache`, the call has only the new tokens, which are added to it."""
    forms = forms_of(bands).items()
    if cache is None:
        return {form: _made_afresh(call, form, readers, dtype) for form, readers in forms}
    return {
        form: _stored(call, form, reach_of(form, readers), dtype, cache, f"form {number}")
        for number, (form, readers) in enumerate(forms)
    }


def _made_afresh(call: AttentionCall, form: Form, readers: list[Band], dtype: torch.dtype) -> Held:
    given, group = Held(call.key if form.is_keys else call.value, call.mask.first_key), form.group
    spans = [span for band in readers if (span := band.keys_of_any(call.queries))] or [range(0)]
    wanted = range(min(span.start for span in spans) // group * group, max(span.stop for span in spans))
    if wanted and wanted.start < given.first:
        raise EvalkitError("The model's own cache has dropped keys of a sliding layer that the method needs.")
    whole_groups = range(wanted.start, wanted.stop + -wanted.stop % group)
    tensor, centre = prepared(given.at(whole_groups), wanted, form, dtype, None, "")
    return Held(tensor, wanted.start, centre)


def _stored(
    call: AttentionCall, form: Form, reach: int | None, dtype: torch.dtype, cache: LayerCache, name: str
) -> Held:
    new, start = call.key if form.is_keys else call.value, cache.length // form.group * form.group
    if form.group > 1:  # The group that was unfinished is rounded again, with the tokens that have joined it.
        new = cache.extend(f"{name}, unrounded", new, form.group)[:, :, start - call.stop :]
    wanted = range(min(start, form.sinks or start), min(call.stop, form.sinks or call.stop))
    tensor, centre = prepared(new, wanted, form, dtype, cache, name)
    tensor = cache.extend(name, tensor, reach, wanted.start, form.sinks)
    return Held(tensor, wanted.stop - tensor.shape[2], centre)
