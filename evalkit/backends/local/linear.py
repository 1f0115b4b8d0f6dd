"""The one linear layer, and the weight behind it, which owns storage, widening and packing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto

import torch
from torch import Tensor, nn

from evalkit.backends.local.memory.plan import Plan
from evalkit.backends.local.rounded_weights import RoundWeight
from evalkit.errors import EvalkitError
from evalkit.kernels import operators
from evalkit.models.weights import Fetch

_is_installing = ContextVar("is_installing", default=False)


@contextmanager
def weights_out_of_reach() -> Iterator[None]:
    """While a method is installed. `Weight.get` may give a passing copy, and a change to that would be lost unseen."""
    before = _is_installing.set(True)
    try:
        yield
    finally:
        _is_installing.reset(before)


class Keep(Enum):
    READY = auto()  # On the device, in the dtype that it is used in.
    STORED = auto()  # On the device in 16 bits; widened for each use.
    NOTHING = auto()  # Fetched for each use.


class Weight:
    def __init__(
        self,
        fetch: Fetch,
        plan: Plan,
        device: torch.device,
        keep: Keep,
        in_product: bool = True,
        pack: bool = False,
        transposed: bool = False,
        quantise: RoundWeight | None = None,
    ) -> None:
        """A weight that is not `in_product`, such as a table of positions, is in the dtype of the residual stream.

        `pack` allows oneDNN's blocked layout, which only its own kernels take. `quantise` is that of `--weights`.
        """
        self.rounded_to = plan.product_dtype if in_product else plan.stream_dtype
        self.dtype, self.device = plan.kernel_dtype if in_product else plan.stream_dtype, device
        self.keep, self._fetch, self._transposed, self._quantise = keep, fetch, transposed, quantise
        self._ready: Tensor | None = None
        self._holders = 0
        if keep is Keep.STORED:
            dtype = None if self.rounded_to == torch.float32 else self.rounded_to
            if quantise and dtype:  # In F32 it is quantised at each use: 16 bits cannot hold the result.
                self._fetch, self._quantise = quantise(fetch().to(device), dtype).detach, None
            else:
                self._fetch = fetch().to(device, dtype, copy=plan.copies_weights).detach
        elif keep is Keep.READY:
            packs = pack and plan.packs and operators.has_onednn(device, self.dtype)
            ready = self._converted(copy=plan.copies_weights and device.type == "cpu" and not packs)
            self._ready, self._holders = operators.pack(ready) if packs else ready, 1

    def _converted(self, copy: bool = False) -> Tensor:
        # Moved first and converted second: the narrow form crosses the bus, and the device does the work.
        stored = self._fetch().to(self.device)
        rounded = self._quantise(stored, self.rounded_to) if self._quantise else stored.to(self.rounded_to, copy=copy)
        return (rounded.t() if self._transposed else rounded).to(self.dtype)

    def on_device(self) -> Tensor:
        """For one that an accelerator keeps: that tensor, laid out as the model has it."""
        if self._ready is None:
            return self._fetch()
        return self._ready.t() if self._transposed else self._ready

    def get(self) -> Tensor:
        if _is_installing.get():
            raise EvalkitError("A method that reads or changes the model's weights must have `needs_weights = True`.")
        if self._ready is not None:
            return self._ready
        ready = self._converted()
        if self._holders:
            self._ready = ready
        return ready

    def hold(self) -> None:
        self._holders += 1

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._ready = None


@contextmanager
def held(weights: Iterable[Weight]) -> Iterator[None]:
    """Fetch and widen each weight once, however often it is used inside the block."""
    weights = list(weights)
    for weight in weights:
        weight.hold()
    try:
        yield
    finally:
        for weight in weights:
            weight.release()


class Linear(nn.Module):
    """Multiplies in the weight's dtype, and returns `stream_dtype`."""

    def __init__(self, matrix: Weight, shape: tuple[int, int], bias: Tensor | None, stream_dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix, self.bias, self.stream_dtype = matrix, bias, stream_dtype
        self.out_features, self.in_features = shape
        self.training = False

    @property
    def weight(self) -> Tensor:
        """For the few models that multiply by a layer's weight themselves."""
        return self.matrix.get().to_dense().to(self.stream_dtype)

    def forward(
        self, x: Tensor, activation: str | None = None, times: Tensor | None = None, narrow: bool = False
    ) -> Tensor:
        """`narrow` says that the result only feeds another product, so it need not be widened."""
        matrix = self.matrix
        x = x.to(matrix.rounded_to).to(matrix.dtype)
        # Some biases are far larger than the product, whose digits a sum in 16 bits would lose. So where nothing
        # else is folded into the product, the bias is added afterwards, in the stream's dtype.
        folds = narrow or activation or times is not None
        if not folds and matrix.dtype != self.stream_dtype and operators.has_wide_products(x.device, matrix.dtype):
            result = operators.wide_linear(x, matrix.get())
            return (result if self.bias is None else result.add_(self.bias)).to(self.stream_dtype)
        folds = folds or matrix.rounded_to == self.stream_dtype
        result = operators.linear(x, matrix.get(), self.bias if folds else None, activation, times)
        if narrow:
            return result
        result = result.to(matrix.rounded_to).to(self.stream_dtype)
        return result if folds or self.bias is None else result.add_(self.bias)
