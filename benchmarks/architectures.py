"""`make sweep`: a tiny random model of every causal-LM class in transformers, against its own forward."""

import sys
import tempfile
import warnings
from collections import defaultdict

import torch
from accelerate import init_empty_weights
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import evalkit
from evalkit.errors import EvalkitError, first_line
from tests.dense_self_extend import dense_self_extend
from tests.tiny import TEXTS, TRAINED, plain_loss, randomised, save, tiny_config, tiny_tokenizer

_MOST_PARAMETERS, _TOLERANCE = 20_000_000, 1e-4
_TEXTS = [TEXTS[2][:200], TEXTS[1]]


def _build(model_type: str, folder: str) -> torch.nn.Module:
    config = tiny_config(model_type)
    with init_empty_weights(include_buffers=True):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("not tiny")
    randomised(config).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _outcome(expected: float | None, folder: str, tokenizer: str, **options: object) -> str:
    try:
        record = evalkit.score(folder, tokenizer, data=_TEXTS, dtype="f32", out=None, progress=False, **options)
    except EvalkitError as error:
        return f"refused: {str(error).replace(folder.rpartition('/')[2], 'it')[:90]}"
    except Exception as error:
        return f"CRASHED: {type(error).__name__}: {first_line(error)[:90]}"
    if expected is None:
        return "runs; the dense form does not fit it"
    return (
        "matches"
        if abs(record.metrics.loss - expected) < _TOLERANCE
        else f"WRONG: by {record.metrics.loss - expected:.4f}"
    )


def _check(model_type: str, tokenizer: str) -> tuple[str, str | None]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = _build(model_type, folder)
            expected = plain_loss(lambda ids: model(ids, use_cache=False), tiny_tokenizer(), _TEXTS, 48)
        except Exception:
            return "cannot be built tiny", None
        if (plain := _outcome(expected, folder, tokenizer, ctx=48)) != "matches":
            return plain, None
        try:
            with dense_self_extend(model, 4, 16, TRAINED):
                dense = plain_loss(lambda ids: model(ids, use_cache=False), tiny_tokenizer(), _TEXTS, 100)
        except Exception:
            dense = None
        return plain, _outcome(dense, folder, tokenizer, ctx=100, extend="self-extend:group=4,window=16")


def main() -> None:
    warnings.simplefilter("ignore")
    found: dict[tuple[str, str], list[str]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer = save(scratch)
        for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
            outcomes = _check(model_type, tokenizer)
            print(model_type, *filter(None, outcomes), sep=" | ", file=sys.stderr, flush=True)
            for check, outcome in zip(("Scoring", "Self-Extend"), outcomes, strict=True):
                if outcome:
                    found[check, outcome.partition(":")[0]].append(model_type)
    for (check, outcome), names in sorted(found.items()):
        print(f"{check}, {outcome} ({len(names)}): {', '.join(names)}")
    sys.exit(any(outcome in ("WRONG", "CRASHED") for _, outcome in found))


if __name__ == "__main__":
    main()
