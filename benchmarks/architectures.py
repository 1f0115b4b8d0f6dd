"""`make sweep`: a tiny random model of every causal-LM and multimodal type in transformers, against its own forward.

Give types to check only those. It fails if any result is wrong, any method changes nothing, or any run ends in a
traceback.
"""

import copy
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
)

import evalkit
from benchmarks.tiny_configs import tiny_configs
from evalkit.backends.local.rounded_weights import roundings
from evalkit.errors import EvalkitError, first_line
from evalkit.methods import RULES, parse_cache, recorded_method
from evalkit.methods.rope_scaling import RopeScaling
from evalkit.models.limits import lift_sliding_window, sliding_window, text_config, trained_length
from evalkit.records.schema import Extension, Settings
from tests.dense_rules import dense
from tests.tiny import TEXTS, TRAINED, plain_losses, plain_token_losses, randomised, tiny_tokenizer

_TYPES = list(dict.fromkeys([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES]))
_MOST_PARAMETERS, _TOLERANCE = 30_000_000, 1e-4
_LONG, _SHORT = [TEXTS[2][:220], TEXTS[1]], [TEXTS[0][:120]]  # Past the trained length, and within it.
_LONG_CTX = 100
_RUN = {"dtype": "f32", "device": "cpu", "progress": False}
_CHANGES = [("extend", name) for name in (*(rule.name for rule in RULES), "llama3")]
_CHANGES += [("cache", "q4_0"), ("cache", "kivi"), ("weights", "q4_0")]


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
            _own_losses(model, _SHORT, 48)
            return model
        except Exception as error:
            failures.append(error)
    raise failures[0]


def _own_losses(model: torch.nn.Module, texts: list[str], ctx: int) -> np.ndarray:
    return plain_token_losses(lambda ids: model(input_ids=ids, use_cache=False), tiny_tokenizer(), texts, ctx)


def _dense_losses(model: torch.nn.Module, settings: Settings) -> np.ndarray:
    """The plain form of whatever was done to the model. It gets a copy, whose window it may lift."""
    model, method, cache = copy.deepcopy(model), recorded_method(settings.extension), None
    if settings.weights:
        quantisers = roundings(model, settings.weights)
        for name, quantise in quantisers.items():
            model.get_parameter(name).data = quantise(model.get_parameter(name).data, torch.float32)
    if isinstance(method, RopeScaling):
        method.install(model, settings.trained_ctx)
    if isinstance(method, RopeScaling) or settings.weights:
        return _own_losses(model, _LONG, _LONG_CTX)
    if settings.cache and (rounding := parse_cache(str(settings.cache)).rounding(text_config(model).model_type)):

        def cache(key: torch.Tensor, value: torch.Tensor) -> tuple:
            return rounding.keys(key[None])[0], rounding.values(value[None])[0], rounding.group

    trained = TRAINED if settings.cache else lift_sliding_window(model, settings.trained_ctx)
    with dense(model, settings.extension, trained, cache):
        return plain_token_losses(lambda ids: model(ids, use_cache=False), tiny_tokenizer(), _LONG, _LONG_CTX)


def _outcome(
    run: Callable[[], tuple[np.ndarray, Any]], expected: Callable[[Any], np.ndarray], plain: Any = None
) -> str:
    """`run` gives evalkit's losses, and what `expected` needs. With `plain`, they must differ from those."""
    try:
        losses, made = run()
    except EvalkitError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"CRASHED: {type(error).__name__}: {first_line(error)}"
    try:
        gaps = losses - expected(made)
    except Exception as error:
        return f"UNCHECKED: the plain form failed: {first_line(error)}"
    change = np.inf if plain is None else np.abs(losses - plain).mean()
    if change < _TOLERANCE / 10:
        return "IDLE: it changed nothing"
    # A number between two steps of a rounded cache may go either way, which leaves a part of the change unexplained.
    is_close = np.abs(gaps).mean() < (change / 3 if made.settings.cache and made.kind != "curve" else _TOLERANCE)
    # Two experts whose scores tie can go either way. It is listed apart, so that it is seen.
    if not is_close and "Moe" in made.model.architecture and gaps.size > 100 and (np.abs(gaps) > _TOLERANCE).sum() == 1:
        return "matches but for one token"
    return "matches" if is_close else f"WRONG: by {np.abs(gaps).mean():.5f} a token"


def _scored(folder: Path, **options: Any) -> tuple[np.ndarray, Any]:
    with tempfile.TemporaryDirectory() as out:
        record = evalkit.score(folder, tiny_tokenizer(), out=out, **_RUN | options)
        return np.load(Path(out, ".local", f"{record.key}.npy")), record


def _key_scores(keys: torch.Tensor) -> torch.Tensor:
    """Without ties, which rounding would decide. Norms have many: repeated tokens and normalised keys share theirs."""
    return keys[..., 0] + 0.01 * torch.arange(-keys.shape[1], 0)


class _ByFirstChannel(evalkit.Eviction):
    def scores(self, context: Any) -> torch.Tensor:
        return _key_scores(context.keys)


def _eviction(model: torch.nn.Module, folder: Path) -> str:
    """In a curve, against a mask for each head."""
    ids, context = tiny_tokenizer()(_LONG[0])["input_ids"], 39

    all_slide = sliding_window(model) or model.config.model_type == "recurrent_gemma"

    def run() -> tuple[np.ndarray, Any]:
        options = {"data": _LONG[:1], "ctx": "24,48", "spans": 1, "targets": 8, "cache": _ByFirstChannel(keep=0.25)}
        record = evalkit.curve(folder, tiny_tokenizer(), out=None, **_RUN | options)
        return np.array(record.points[-1].span_nats) / 8, record

    def evict(key: torch.Tensor, mask: torch.Tensor, own_window: int | None) -> torch.Tensor:
        mask, is_held = mask.expand(len(key), -1, -1).clone(), mask[0, context - 1, :context] == 0
        if is_held.all() or all_slide:
            scores = _key_scores(key[:, :context]).where(is_held, -torch.inf)
            for head, worst in enumerate(scores.argsort(descending=True)[:, max(1, int(is_held.sum()) // 4) :]):
                mask[head, context:, worst] = -torch.inf
        return mask

    def expected(record: Any) -> np.ndarray:
        window = ids[: record.span_starts[0] + 8][-48:]
        with dense(model, Extension(), TRAINED, evict=evict):
            losses = plain_losses(lambda ids: model(ids, use_cache=False), window)[-8:]
        if torch.allclose(losses, plain_losses(lambda ids: model(ids, use_cache=False), window)[-8:], 0, 1e-6):
            raise ValueError("it evicts nothing")
        return losses.mean().numpy()

    return _outcome(run, expected)


def _check(model_type: str) -> tuple[str, dict[str, str]]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, model_type)
        try:
            model = _build(model_type, folder)
        except Exception as error:
            return model_type, {"Building": f"not possible: {' '.join(str(error).split())[:200]}"}
        scored = partial(_scored, folder)
        found = {"Scoring": _outcome(partial(scored, data=_LONG, ctx=48), lambda _: _own_losses(model, _LONG, 48))}
        if found["Scoring"].startswith("WRONG"):
            exact = _own_losses(copy.deepcopy(model).double(), _LONG, 48)
            ours, own = (
                np.abs(each - exact).mean() for each in (scored(data=_LONG, ctx=48)[0], _own_losses(model, _LONG, 48))
            )
            if ours < 2 * own:
                found["Scoring"] = (
                    f"too sensitive to tell: its own forward in F32 is {own:.1e} from F64, ours {ours:.1e}"
                )
        if found["Scoring"] != "matches":
            return model_type, found
        in_pieces = partial(scored, data=_SHORT, ctx="full", stride=10)
        found["Through its cache"] = _outcome(in_pieces, lambda _: _own_losses(model, _SHORT, TRAINED))
        try:
            plain = _own_losses(model, _LONG, _LONG_CTX)
        except IndexError, RuntimeError, ValueError:  # Its table of positions ends before that.
            plain = None
        # Within its trained length a rule rightly does nothing, and some types' lengths cannot be shrunk.
        shortened = {"trained_ctx": TRAINED} if (trained_length(model) or 0) > _LONG_CTX else {}
        for option, value in _CHANGES:
            run = partial(scored, data=_LONG, ctx=_LONG_CTX, **shortened, **{option: value})
            found[f"--{option} {value}"] = _outcome(run, lambda record: _dense_losses(model, record.settings), plain)
        return model_type, found | {"An eviction": _eviction(model, folder)}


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
