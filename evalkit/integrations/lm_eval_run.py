"""`evalkit lm-eval`: lm-eval's own tasks, scores and files, with evalkit's engine as the model."""

import json
import logging
import tempfile
from importlib.util import find_spec
from typing import Any, Unpack

lazy from lm_eval import simple_evaluate
lazy from lm_eval.loggers import EvaluationTracker
lazy from lm_eval.tasks import TaskManager
lazy from lm_eval.utils import handle_non_serializable, make_table

from evalkit.errors import EvalkitError, first_line
from evalkit.keywords import LmEvalKeywords
from evalkit.options import EngineOptions, LmEvalOptions
from evalkit.run.ranks import is_follower
lazy from evalkit.integrations.lm_eval import EvalkitLM

log = logging.getLogger(__name__)


def lm_eval(
    model: Any,
    tokenizer: Any = None,
    *,
    extend: Any = "none",
    cache: Any = "full",
    weights: str = "saved",
    **options: Unpack[LmEvalKeywords],
) -> dict[str, Any]:
    """Run lm-eval's tasks. Returns what its `simple_evaluate` does, which under `torchrun` is None after rank 0."""
    asked = LmEvalOptions.parse({**options, "extend": extend, "cache": cache, "weights": weights})
    if not find_spec("lm_eval"):
        raise EvalkitError("This needs lm-eval. Install evalkit with its `lm-eval` extra.")
    if asked.include_path and not asked.include_path.is_dir():
        raise EvalkitError(f"--include-path takes a folder of task files, and {asked.include_path} is none.")
    if path := asked.output_path:  # lm-eval would find out after the run, and only warn.
        folder = path.parent if path.suffix == ".json" else path
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise EvalkitError(f"--output-path {path} cannot be written: {error.strerror}.") from error
    given = {name: getattr(asked, name) for name in EngineOptions.model_fields}
    runs = EvalkitLM(model, **given | ({} if tokenizer is None else {"tokenizer": tokenizer}))
    # RULER's tasks make their prompts with the tokenizer that this names.
    metadata = {"pretrained": runs.tokenizer.name_or_path} | asked.metadata
    manager = TaskManager(include_path=asked.include_path and str(asked.include_path), metadata=metadata)
    if unknown := [name for name in asked.tasks if not manager.match_tasks([name])]:
        raise EvalkitError(f"lm-eval has no task {unknown[0]!r}. `lm-eval ls` lists them; see also --include-path.")
    tracker = EvaluationTracker(str(asked.output_path)) if asked.output_path and not is_follower() else None
    own = asked.model_dump(include={"num_fewshot", "limit", "apply_chat_template"})
    own["model_args"] = {"pretrained": runs.local.info.name}  # Its files are named after that.
    try:
        with runs.local.staying_loaded():
            results = simple_evaluate(
                runs,
                tasks=manager.match_tasks(list(asked.tasks)),
                task_manager=manager,
                evaluation_tracker=tracker,
                **own,
            )
    except EvalkitError, MemoryError:
        raise
    except Exception as error:  # Its tasks fetch data and run code of their own, which can raise anything.
        raise EvalkitError(f"lm-eval failed with {type(error).__name__}: {first_line(error)}.") from error
    if results and asked.num_fewshot and (fixed := [task for task, shots in results["n-shot"].items() if shots == 0]):
        log.warning("--num-fewshot did not apply to %s: lm-eval keeps a task's own setting of 0.", ", ".join(fixed))
    if tracker:
        tracker.save_results_aggregated(
            {name: results[name] for name in results if name != "samples"}, results["samples"]
        )
        for task, samples in results["samples"].items():
            tracker.save_results_samples(task, samples)
    return results


def as_text(results: dict[str, Any], as_json: bool) -> str:
    if as_json:
        return json.dumps(
            {name: results[name] for name in results if name != "samples"}, default=handle_non_serializable
        )
    return "\n".join(make_table(results, part) for part in ("results", "groups") if results.get(part))
