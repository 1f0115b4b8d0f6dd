"""`make sweep`: a tiny random model of every causal-LM and multimodal type in transformers, against its own forward.

Give types to check only those. It fails if any result is wrong, or any run ends in a traceback.
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from multiprocessing import get_context
from pathlib import Path

import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

import evalkit
from benchmarks.tiny_configs import tiny_configs
from evalkit.errors import EvalkitError, first_line
from evalkit.models.limits import lift_sliding_window, sliding_window
from tests.dense_self_extend import dense_self_extend
from tests.tiny import TEXTS, TRAINED, plain_loss, randomised, tiny_tokenizer

_TYPES = list(dict.fromkeys([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES]))
_MOST_PARAMETERS, _TOLERANCE = 30_000_000, 1e-4
_LONG, _SHORT = [TEXTS[2][:220], TEXTS[1]], [TEXTS[0][:120]]  # Past the trained length, and within it.


def _build(model_type: str, folder: Path) -> torch.nn.Module:
    """As it comes back from its files, and able to run."""
    failures = []
    auto = AutoModelForCausalLM if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES else AutoModelForMultimodalLM
    for settings in tiny_configs(model_type):
        try:
            config = AutoConfig.for_model(**settings)
            with init_empty_weights(include_buffers=True):
                if auto.from_config(config).num_parameters() > _MOST_PARAMETERS:
                    raise ValueError("it is not tiny")
            randomised(config, auto=auto).save_pretrained(folder)
            if hasattr(config, "text_config"):  # Some keep only that part, and do not load from it.
                config.save_pretrained(folder)
            model = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
            _own_loss(model, _SHORT, 48)
            return model
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _own_loss(model: torch.nn.Module, texts: list[str], ctx: int) -> float:
    return plain_loss(lambda ids: model(input_ids=ids, use_cache=False), tiny_tokenizer(), texts, ctx)


def _dense_loss(model: torch.nn.Module, group: int, window: int) -> float:
    with dense_self_extend(model, group, window, lift_sliding_window(model, TRAINED)):
        return plain_loss(lambda ids: model(ids, use_cache=False), tiny_tokenizer(), _LONG, 100)


def _outcome(expected: Callable[[], float], folder: Path, **options: object) -> str:
    try:
        loss = evalkit.score(
            folder, tiny_tokenizer(), dtype="f32", device="cpu", out=None, progress=False, **options
        ).metrics.loss
    except EvalkitError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"CRASHED: {type(error).__name__}: {first_line(error)}"
    try:
        gap = loss - expected()
    except Exception as error:
        return f"UNCHECKED: the plain form failed: {first_line(error)}"
    return "matches" if abs(gap) < _TOLERANCE else f"WRONG: by {gap:.5f}"


def _check(model_type: str) -> tuple[str, dict[str, str]]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, model_type)
        try:
            model = _build(model_type, folder)
        except Exception as error:
            return model_type, {"Building": f"not possible: {' '.join(str(error).split())[:200]}"}
        found = {"Scoring": _outcome(lambda: _own_loss(model, _LONG, 48), folder, data=_LONG, ctx=48)}
        if found["Scoring"] == "matches":
            in_pieces = {"data": _SHORT, "ctx": "full", "stride": 10}
            found["Through its cache"] = _outcome(lambda: _own_loss(model, _SHORT, TRAINED), folder, **in_pieces)
            group, window = (16, 2) if sliding_window(model) else (4, 16)  # It must stay within its own window.
            extended = {"data": _LONG, "ctx": 100, "extend": f"self-extend:group={group},window={window}"}
            found["Self-Extend"] = _outcome(lambda: _dense_loss(model, group, window), folder, **extended)
        return model_type, found


def main() -> None:
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    with get_context("spawn").Pool(min(8, torch.get_num_threads())) as pool:
        for model_type, outcomes in pool.imap(_check, sys.argv[1:] or _TYPES):
            for check, outcome in outcomes.items():
                print(model_type, check, outcome, sep=" | ", file=sys.stderr, flush=True)
                found[check, outcome.partition(":")[0]].append(model_type)
    for (check, outcome), names in sorted(found.items()):
        print(f"{check}, {outcome} ({len(names)}): {', '.join(names)}")
    sys.exit(any(outcome.isupper() for _, outcome in found))


if __name__ == "__main__":
    main()
