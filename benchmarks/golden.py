"""Holds a change to the results from before it: `save FILE` first, then `check FILE`, on the same machine.

It keeps each token's loss and each needle reply, over a spread of models, dtypes, plans and methods.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np

import evalkit
from evalkit.backends.local import engine
from evalkit.backends.local.memory.planner import fitting_plans
from evalkit.methods import METHODS
from evalkit.task import TASKS
from tests.tiny import ARCHITECTURES, TEXTS, save, tiny_model

_DTYPES, _TOLERANCE = ("f32", "bf16", "bf16-native"), 1e-5
_GRID = {"ctx": "150,170", "depths": "0,100", "trials": 1, "max_new_tokens": 4}
_PLANS = {"fastest": fitting_plans, "leanest": lambda needs, *rest: [min(fitting_plans(needs, *rest), key=needs.peak)]}


def _cases(scratch: Path) -> Iterator[tuple[str, str, dict]]:
    """A model, a plan and the options of `score`, or with `trials` those of `needle`."""
    tokenizer = {"tokenizer": save(scratch / "tokenizer")}
    for name in ARCHITECTURES:
        model, texts = save(scratch / name, tiny_model(name)), tokenizer | {"data": TEXTS}
        yield from ((model, plan, texts | {"ctx": 48, "dtype": dtype}) for plan, dtype in product(_PLANS, _DTYPES))
        yield model, "fastest", tokenizer | {"data": TEXTS[1:2], "ctx": "full", "stride": 7}
        for method in METHODS if name == "llama" else ("none", "self-extend"):
            yield model, "fastest", texts | {"ctx": 128, "extend": method}
            yield model, "fastest", tokenizer | _GRID | {"extend": method}
    for model, dtype in product(("pythia-14m", "distilgpt2", "smollm2-135m-instruct"), _DTYPES):
        yield model, "fastest", {"data": "python-docs", "limit": 2, "ctx": 512, "dtype": dtype}
    yield from (("pythia-70m-deduped", "fastest", {"task": task, "ctx": 300, "trials": 1}) for task in TASKS)


def _result(model: str, plan: str, options: dict) -> dict:
    with patch.object(engine, "fitting_plans", _PLANS[plan]):
        try:
            if "trials" not in options:
                return {"losses": evalkit.token_losses(model, out=None, progress=False, **options)["loss"].tolist()}
            record = evalkit.needle(model, out=None, progress=False, **options)
        except evalkit.EvalkitError:
            return {"losses": []}
    trials = [trial for cell in record.cells + record.controls for trial in cell.trials]
    return {"losses": [trial.answer_loss for trial in trials], "replies": [trial.answer for trial in trials]}


def _agree(before: dict, after: dict) -> bool:
    is_alike = before.get("replies") == after.get("replies") and len(before["losses"]) == len(after["losses"])
    return is_alike and np.allclose(before["losses"], after["losses"], rtol=0, atol=_TOLERANCE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["save", "check"])
    parser.add_argument("file", type=Path)
    given, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        for model, plan, options in _cases(Path(scratch)):
            shown = {name: value for name, value in options.items() if name not in ("data", "tokenizer")}
            results[f"{Path(model).name}, {plan}, {shown}"] = _result(model, plan, options)
    if given.action == "save":
        given.file.write_text(json.dumps(results))
    saved = json.loads(given.file.read_text())
    changed = [case for case in saved if case not in results or not _agree(saved[case], results[case])]
    print(*changed, f"{len(changed)} of {len(saved)} cases differ from {given.file}.", sep="\n")
    raise SystemExit(bool(changed))


if __name__ == "__main__":
    main()
