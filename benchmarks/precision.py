"""How far each kind of BF16 lies from F32."""

from argparse import Namespace
from unittest.mock import patch

import torch

import evalkit
from benchmarks.common import FIVE_MODELS, run_parts, show
from evalkit.backends.local.memory.plan import Plan
from evalkit.kernels import interface


def _losses(given: Namespace, split: str, articles: int):
    for model in given.models or FIVE_MODELS:

        def loss(dtype: str, model: str = model) -> float:
            options = {
                "split": split,
                "limit": articles,
                "device": given.device,
                "out": None,
                "progress": False,
            }
            return evalkit.score(model, dtype=dtype, **options).metrics.loss

        yield model, loss


def test_split(given: Namespace) -> None:
    """`benchmarks.speed` has the validation split."""
    rows = [
        {"Model": model, "bf16": f"{loss('bf16') - loss('f32'):+.4f}"}
        for model, loss in _losses(given, "test", given.articles)
    ]
    show(f"Loss over F32's, on {given.articles} articles of the test split", rows)


def attention(given: Namespace) -> None:
    """The inputs of a GPU's 16-bit attention, rounded on any device; the sums stay in F32."""
    narrow, rows = interface.narrow, []
    for model, loss in _losses(given, "validation", 1):
        exact = loss("f32")
        row = {
            "Model": model,
            "bf16-native": f"{loss('bf16-native') - exact:+.4f}",
            "bf16": f"{loss('bf16') - exact:+.4f}",
        }
        for name, dtype in (("BF16", torch.bfloat16), ("FP16", torch.float16)):
            with (
                patch.object(Plan, "attention_dtype", dtype),
                patch.object(interface, "narrow", lambda *parts: [part.float() for part in narrow(*parts)]),
            ):
                row[f"bf16, {name} attention"] = f"{loss('bf16') - exact:+.4f}"
        rows.append(row)
    show("Loss over F32's, on the first article", rows)


if __name__ == "__main__":
    run_parts([test_split, attention], __doc__)
