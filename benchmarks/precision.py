"""How far each kind of BF16 lies from F32."""

import sys
from argparse import Namespace

import evalkit
from benchmarks.common import FIVE_MODELS, run_parts, show
from evalkit.units import GIB
from tests.simulated_cuda import simulated


def _losses(given: Namespace, split: str, articles: int):
    for model in given.models or FIVE_MODELS:

        def loss(dtype: str, model: str = model, device: str = given.device) -> float:
            options = {"split": split, "limit": articles, "out": None, "progress": False}
            return evalkit.score(model, dtype=dtype, device=device, **options).metrics.loss

        yield model, loss


def test_split(given: Namespace) -> None:
    """`benchmarks.speed` has the validation split."""
    rows = [
        {"Model": model, "bf16": f"{loss('bf16') - loss('f32'):+.4f}"}
        for model, loss in _losses(given, "test", given.articles)
    ]
    show(f"Loss over F32's, on {given.articles} articles of the test split", rows)


def gpus(given: Namespace) -> None:
    """A simulated GPU rounds where a real one does, but sums in the CPU's order."""
    rows = []
    for model, loss in _losses(given, "validation", 1):
        exact = loss("f32")
        row = {"Model": model} | {dtype: f"{loss(dtype) - exact:+.4f}" for dtype in ("bf16-native", "bf16")}
        for card, capability in (("A100", (8, 0)), ("T4", (7, 5))):
            with simulated(capability=capability, memory=80 * GIB):
                row[f"bf16, simulated {card}"] = f"{loss('bf16', device='cuda') - exact:+.4f}"
        rows.append(row)
        print(row, file=sys.stderr, flush=True)
    show("Loss over F32's, on the first article", rows)


if __name__ == "__main__":
    run_parts([test_split, gpus], __doc__)
