"""The plan: every choice about how a model runs. Only its dtype can change the number."""

from dataclasses import dataclass

import torch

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
    widen_on_use: bool = False  # Weights stay in the checkpoint's 16 bits, and F32 copies are short-lived.
    streamed_layers: int = 0  # The last layers, which are read from host memory or disk for each batch.
    streamed_head: bool = False
    # Weights come as views of a mapped file. The system maps whole megabytes round each view and counts them all as
    # resident, so a weight that stays in memory is copied out of its view.
    copies_weights: bool = False
    step: str = "full speed"

    @property
    def product_dtype(self) -> torch.dtype:
        """Of the large matrix products."""
        return torch.float32 if self.dtype == "f32" else torch.bfloat16

    @property
    def stream_dtype(self) -> torch.dtype:
        """Of everything between them: the residual stream, norms, biases and attention."""
        return torch.bfloat16 if self.dtype == "bf16-native" else torch.float32

    @property
    def attention_dtype(self) -> torch.dtype | None:
        """Where it is not the stream's. F32 attention is dear on a GPU, and with centred keys BF16 will do."""
        return torch.bfloat16 if self.dtype == "bf16" and self.device.type == "cuda" else None
