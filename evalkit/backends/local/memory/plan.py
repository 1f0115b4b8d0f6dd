"""The plan: every choice about how a model runs. Only its dtype can change the number."""

from dataclasses import dataclass

import torch

from evalkit.kernels.operators import has_bf16_products, has_fp16_products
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
    prefetch_bytes: int = 0  # So much of the streamed weights may be on its way to a GPU before it is needed.
    offloaded_caches: tuple[int, ...] = ()  # The layers whose keys and values are kept in host memory.
    replies: int = 1  # So many are decoded together, each with a cache of its own.
    branch_tokens: int = 0  # Room for the questions and replies that share those caches: see `kernels/branches.py`.
    f32_kernels: bool = False  # The device's 16-bit kernels have proved wrong, or too narrow for this model.
    # Weights come as views of a mapped file. The system maps whole megabytes round each view and counts them all as
    # resident, so a weight that stays in memory is copied out of its view.
    copies_weights: bool = False
    packs: bool = True  # Weights that stay on the CPU are laid out for oneDNN, where that is in use.
    step: str = "full speed"

    def device_of(self, layer: int | None) -> torch.device:
        return self.layer_devices[layer] if self.layer_devices and layer is not None else self.device

    @property
    def product_dtype(self) -> torch.dtype:
        """What the factors of the large matrix products are rounded to."""
        return torch.float32 if self.dtype == "f32" else torch.bfloat16

    @property
    def kernel_dtype(self) -> torch.dtype:
        """What they are multiplied in. BF16 kernels sum in F32, so F32 kernels give the same on the rounded factors."""
        if self.dtype == "f32" or self.f32_kernels:
            return torch.float32
        if has_bf16_products(self.device):
            return torch.bfloat16
        # FP16 holds a BF16 value exactly unless it is huge or tiny. A huge one shows as a loss that is not finite.
        return torch.float16 if has_fp16_products(self.device) else torch.float32

    @property
    def stream_dtype(self) -> torch.dtype:
        """Of everything between them: the residual stream, norms, biases and attention."""
        return torch.bfloat16 if self.dtype == "bf16-native" else torch.float32

    @property
    def attention_dtype(self) -> torch.dtype | None:
        """Where it is not the stream's. F32 attention is dear on a GPU, and with centred keys 16 bits do."""
        return self.kernel_dtype if self.device.type == "cuda" or self.f32_kernels else None

    @property
    def groups_experts(self) -> bool:
        """torch's grouped product is for BF16 on CUDA. Elsewhere it is no faster than a loop, and takes more memory."""
        return self.device.type == "cuda" and self.kernel_dtype == torch.bfloat16
