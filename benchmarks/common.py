"""What the benchmarks share: the text, the device, and how tables are printed."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

from tabulate import tabulate

from evalkit.backends.local.devices import choose_devices, describe

FIVE_MODELS = {
    "pythia-14m": 2048,
    "pythia-70m-deduped": 2048,
    "pythia-160m": 2048,
    "gpt2": 1024,
    "smollm2-135m": 2048,
}


def show(title: str, rows: list[dict]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}", flush=True)


def run_parts(parts: list[Callable[[argparse.Namespace], None]], description: str | None) -> None:
    """The command line of a benchmark that has several parts."""
    names = {part.__name__.replace("_", "-"): part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"Default: all of {', '.join(names)}.")
    parser.add_argument("--articles", type=int, default=10, help="How many of WikiText's articles to use.")
    parser.add_argument("--rounds", type=int, default=1, help="Alternate this often, and report medians.")
    parser.add_argument("--models", nargs="+", help="Other models than the part's own.")
    parser.add_argument("--device", default=str(choose_devices(None)[0]))
    given = parser.parse_args()
    if unknown := set(given.parts) - names.keys():
        parser.error(f"no part named {min(unknown)}")
    print(f"Device: {describe(choose_devices(given.device)[0])}")
    with tempfile.TemporaryDirectory() as scratch:
        given.scratch = Path(scratch)
        for name in given.parts or names:
            names[name](given)
