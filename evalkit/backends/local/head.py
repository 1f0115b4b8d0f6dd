"""Hidden states to losses, a tile of logits at a time.

A batch's whole logits, [positions, vocabulary], are often larger than the model. Only their log-sum-exp is needed.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from evalkit.backends.local.linear import Keep, Weight, held
from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.uploads import Streaming
from evalkit.kernels import operators
from evalkit.models.weights import Fetch

_LOG2_E = float(np.float32(math.log2(math.e)))
Tile = tuple[slice, slice, Tensor]  # Rows, vocabulary columns, and their F32 logits, which the caller may overwrite.


def head_name(model: Any) -> str | None:
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if not isinstance(getattr(head, "weight", None), Tensor):
        return None
    return next((name for name, module in model.named_modules() if module is head), None)


class HeadReachedError(Exception):
    """Ends a forward pass at the head, and carries its input out.

    transformers has no way to ask for that input: architectures scale or project their last hidden state first.
    """

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


class HeadStub(nn.Module):
    """Stands where the model's head was, so that its forward never computes the whole logits."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight  # Some forwards read its dtype or its device.
        self.was_called = False
        self._logits: Tensor | None = None
        self._inputs: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:
        self.was_called = True
        if self._logits is None:
            raise HeadReachedError(hidden)
        self._inputs.append(hidden)
        return self._logits

    @contextmanager
    def giving(self, logits: Tensor) -> Iterator[list[Tensor]]:
        """Let the forward run to its end with these logits. Yields a list of the hidden states that arrive."""
        self._logits = logits
        try:
            yield self._inputs
        finally:
            self._logits, self._inputs = None, []


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the head: `cap * tanh(scale * logits / cap)`."""

    scale: float = 1.0
    cap: float | None = None

    def apply_(self, logits: Tensor) -> Tensor:
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return logits if self.scale == 1 else logits.mul_(self.scale)


class RunningSoftmax:
    """Each row's log-sum-exp, over tiles that come in column order. It is in base 2: `exp2` is faster than `exp`."""

    def __init__(self, targets: Tensor) -> None:
        self._targets = targets[:, None]
        # `total` sums 2 ** (shift + logit in base 2), where the shift brings the largest so far to 0.
        self.shift = torch.full(self._targets.shape, 1e30, device=targets.device, dtype=torch.float32)
        self.total, self._chosen = torch.zeros_like(self.shift), torch.zeros_like(self.shift)

    def add(self, rows: slice, start: int, logits: Tensor, top: Tensor | None = None) -> Tensor:
        """Turns the logits into their terms of `total`, and returns the factor by which earlier terms shrank."""
        place = self._targets[rows] - start
        # The last tile that starts at or before a target holds it.
        found = logits.gather(1, place.clamp(0, logits.shape[1] - 1))
        torch.where(place >= 0, found, self._chosen[rows], out=self._chosen[rows])
        top = logits.amax(1, keepdim=True) if top is None else top
        lower = torch.minimum(self.shift[rows], top * -_LOG2_E)
        added = torch.add(lower, logits, alpha=_LOG2_E, out=logits).exp2_().sum(1, keepdim=True)
        shrunk = (lower - self.shift[rows]).exp2_()
        self.total[rows].mul_(shrunk).add_(added)
        self.shift[rows] = lower
        return shrunk

    def state(self) -> Tensor:
        """[3, rows]. A caller takes all that it needs from the device in one go, since each time it must wait."""
        return torch.stack([self.total, self.shift, self._chosen])[..., 0]


def log_sums_and_losses(state: Tensor) -> tuple[Tensor, Tensor]:
    """From a `RunningSoftmax.state`, in F64 and on the CPU."""
    total, shift, chosen = state.cpu().double()
    log_sums = (total.log2() - shift) / _LOG2_E
    return log_sums, log_sums - chosen


class Head(ABC):
    vocabulary: int
    tile_shape: tuple[int, int]  # At most.

    @abstractmethod
    def tiles(self, hidden: Tensor) -> Iterator[Tile]:
        """Every logit of [rows, width] hidden states once. A row's logits may all be shifted by one amount."""

    def logits(self, hidden: Tensor) -> Tensor:
        """All at once: for a few rows only."""
        logits = torch.empty(len(hidden), self.vocabulary, device=hidden.device, dtype=torch.float32)
        for rows, columns, tile in self.tiles(hidden):
            logits[rows, columns] = tile
        return logits

    def losses(self, hidden: Tensor, targets: Tensor) -> NDArray[np.float32]:
        softmax = RunningSoftmax(targets)
        for rows, columns, logits in self.tiles(hidden):
            softmax.add(rows, columns.start, logits)
            del logits  # Before the next tile is made.
        return log_sums_and_losses(softmax.state())[1].float().numpy()


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


class TiledHead(Head):
    """A linear head, cut along the vocabulary.

    In mixed BF16 its rows are centred first. Some models' logits share a large offset, which softmax ignores
    but which would leave 16 bits no digits for their differences.
    """

    def __init__(
        self,
        fetch: Fetch,
        bias: Tensor | None,
        transform: LogitTransform,
        plan: Plan,
        streaming: Streaming | None = None,
    ) -> None:
        self.vocabulary = len(fetch())
        self.tile_shape = plan.head_rows, plan.head_columns
        self._plan, self._transform = plan, transform
        bias_dtype = torch.promote_types(plan.stream_dtype, plan.kernel_dtype)
        self._bias = None if bias is None else bias.to(plan.device, plan.stream_dtype, copy=True).to(bias_dtype)
        columns = _slices(self.vocabulary, plan.head_columns)
        self._mean: Tensor | None = None
        if plan.dtype == "bf16":
            sums = (fetch()[part].sum(0, dtype=torch.float32) for part in columns)
            self._mean = (torch.stack(list(sums)).sum(0) / self.vocabulary).to(plan.device)
        keep = Keep.NOTHING if plan.streamed_head else Keep.STORED if plan.widen_on_use else Keep.READY
        self._tiles = []
        for part in columns:
            rows: Fetch = partial(_rows_of, fetch, part)
            rows = streaming.ahead(rows, plan.device) if streaming and plan.streamed_head else rows
            centred = partial(_centred, rows, self._mean) if self._mean is not None else rows
            self._tiles.append((part, Weight(centred, plan, plan.device, keep, pack=True)))

    def tiles(self, hidden: Tensor) -> Iterator[Tile]:
        # Softmax ignores the offset that centring took away, but a tanh cap does not, so there it is put back.
        offset = (hidden @ self._mean)[:, None] if self._mean is not None and self._transform.cap else None
        hidden = hidden.to(self._plan.product_dtype).to(self._plan.kernel_dtype)
        for columns, weight in self._tiles:
            bias = None if self._bias is None else self._bias[columns]
            with held([weight]):
                for rows in _slices(len(hidden), self._plan.head_rows):
                    yield (
                        rows,
                        columns,
                        self._tile(hidden[rows], weight.get(), bias, None if offset is None else offset[rows]),
                    )

    def _tile(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, offset: Tensor | None) -> Tensor:
        if self._mean is None:
            return self._transform.apply_(operators.linear(hidden, weight, bias).to(self._plan.stream_dtype)).float()
        if operators.has_wide_products(hidden.device, hidden.dtype):
            logits = operators.wide_linear(hidden, weight)
        else:
            logits = operators.linear(hidden, weight).to(self._plan.product_dtype).float()
        logits = logits if bias is None else logits.add_(bias)
        return self._transform.apply_(logits if offset is None else logits.add_(offset))


def _rows_of(fetch: Fetch, part: slice) -> Tensor:
    return fetch()[part]


def _centred(fetch: Fetch, mean: Tensor) -> Tensor:
    return fetch().to(mean.device) - mean


class OwnHead(Head):
    """The model's own head and whatever follows it, on a few rows at a time."""

    def __init__(self, to_logits: Callable[[Tensor], Tensor], vocabulary: int, plan: Plan) -> None:
        self.vocabulary = vocabulary
        self._to_logits = to_logits
        self.tile_shape = own_head_rows(plan, vocabulary), vocabulary

    def tiles(self, hidden: Tensor) -> Iterator[Tile]:
        for rows in _slices(len(hidden), self.tile_shape[0]):
            yield rows, slice(0, self.vocabulary), self._to_logits(hidden[rows]).to(torch.float32, copy=True)


def own_head_rows(plan: Plan, vocabulary: int) -> int:
    return max(64, plan.head_rows * plan.head_columns // vocabulary)
