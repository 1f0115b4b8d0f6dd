"""The plan: every choice about how a model runs. Only its dtype can change the number."""

from dataclasses import dataclass

import torch

from evalkit.kernels.operators import has_bf16_products
from evalkit.options import Dtype


@dataclass(frozen=True)
class Plan:
    dtype: Dtype = "f32"
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    layer_devices: tuple[torch.device, ...] = ()  # Set when the layers are spread over several GPUs.
    batch_tokens: int = 4096
    head_rows: int = 1024
    head_columns: int = 1024
    slice_tokens: int = 4096  # Feed-forward blocks take this many tokens at a time.
    widen_on_use: bool = False  # Weights stay in 16 bits, and F32 copies are short-lived.
    streamed_layers: int = 0  # The last layers, which are read from host memory or disk for each batch.
    streamed_head: bool = False
    # Weights come as views of a mapped file. The system maps whole megabytes round each view and counts them all as
    # resident, so a weight that stays in memory is copied out of its view.
    copies_weights: bool = False
    step: str = "full speed"

    @property
    def product_dtype(self) -> torch.dtype:
        """What the factors of the large matrix products are rounded to."""
        return torch.float32 if self.dtype == "f32" else torch.bfloat16

    @property
    def kernel_dtype(self) -> torch.dtype:
        """What they are multiplied in. BF16 kernels sum in F32, so F32 kernels give the same on the rounded factors."""
        return self.product_dtype if has_bf16_products(self.device) else torch.float32

    @property
    def stream_dtype(self) -> torch.dtype:
        """Of everything between them: the residual stream, norms, biases and attention."""
        return torch.bfloat16 if self.dtype == "bf16-native" else torch.float32

    @property
    def attention_dtype(self) -> torch.dtype | None:
        """Where it is not the stream's. F32 attention is dear on a GPU, and with centred keys BF16 will do."""
        return torch.bfloat16 if self.dtype == "bf16" and self.device.type == "cuda" else None
