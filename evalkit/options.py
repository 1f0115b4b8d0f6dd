"""Every option, declared once. The CLI's flags and the API's keywords are both made from these classes."""

import codecs
import copy
import io
import json
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, PositiveInt

from evalkit.errors import EvalkitError
from evalkit.units import parse_duration, parse_length, parse_size

Dtype = Literal["f32", "bf16", "bf16-native"]
Weights = Literal["q8_0", "q4_0"]
WHOLE_DOCUMENTS: Final = "full"  # Given as --ctx, it chooses a protocol: see `measures/protocols.py`.
DEFAULT_WITHIN = 5.0


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


# What each parser below takes is what the Python calls' keywords accept: see `keywords.py`.
Lengths = int | str | Iterable[int | str]


def _items(value: str | float | Iterable[Any]) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if isinstance(value, Iterable) else [value]


def _contexts(value: Lengths) -> list[int]:
    items = _items(value)
    lengths = sorted({parse_length(item) for item in items})
    if not lengths or lengths[0] < 2:
        raise EvalkitError("A context needs at least 2 tokens: one to read and one to predict.")
    if isinstance(value, str) and len(items) > 1 and any(item.strip().startswith("0") for item in items):
        raise EvalkitError(f"Commas separate lengths in {value!r}. Write 2048, not 2,048.")
    return lengths


def _depths(value: float | str | Iterable[float | str]) -> list[float]:
    try:
        depths = sorted({float(str(item).strip().removesuffix("%")) for item in _items(value)})
    except ValueError:
        depths = []
    if not depths or not all(0 <= depth <= 100 for depth in depths):
        raise EvalkitError(f"{value!r} is not a list of depths. Give percentages, as in 0,50,100.")
    return depths


def _contexts_or_full(value: Lengths) -> Any:
    return WHOLE_DOCUMENTS if str(value).strip().lower() == WHOLE_DOCUMENTS else tuple(_contexts(value))


def _changes(value: dict[str, Any] | str | Iterable[str]) -> Any:
    if isinstance(value, dict):
        return value
    pairs = [str(item).partition("=") for item in ([value] if isinstance(value, str) else _items(value))]
    if not all(equals for _, equals, _ in pairs):
        raise EvalkitError("Give NAME=VALUE, as in dtype=bf16-native.")
    changes = {name.strip().lstrip("-").replace("-", "_"): setting for name, _, setting in pairs}
    if len(changes) < len(pairs):
        raise EvalkitError("It describes one other set-up, so it names each option once. Run `compare` for each value.")
    return changes


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError) as error:
        raise EvalkitError(f"{name!r} is no text encoding. Common ones are cp1252, latin-1 and utf-16.") from error
    return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name


def yes_or_no(value: bool | Literal["auto", "yes", "no"]) -> Any:
    return ("yes" if value else "no") if isinstance(value, bool) else value


def _text(value: str | Path) -> Any:
    return str(value) if isinstance(value, Path) else value


def _listed(value: str | Sequence[str]) -> Any:
    if any(callable(item) for item in (value if isinstance(value, list | tuple) else [value])):
        raise EvalkitError(
            "Give a name, or an object of a subclass of evalkit.Method or Eviction, not a class or a function."
        )
    return [value] if isinstance(value, str | BaseModel) else value


def _weights(value: str | Sequence[str]) -> Any:
    return [name.strip().lower() for item in _items(value) for name in str(item).split(",")]


def _tasks(value: str | Path | BaseModel | Sequence[str | Path | BaseModel]) -> Any:
    listed: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(item, type) for item in listed):
        raise EvalkitError("Give an object of a subclass of evalkit.Task, not its class.")
    return [_text(item) for item in listed]


def _points(value: float | str) -> float:
    try:
        points = float(str(value).strip().removesuffix("%"))
    except ValueError:
        points = 0
    if not 0.25 <= points <= 50:
        raise EvalkitError(f"{value!r} is no margin. Give points out of 100, from 0.25 to 50, as in --within 3.")
    return points


Length = Annotated[int, BeforeValidator(parse_length)]
Contexts = Annotated[tuple[int, ...], BeforeValidator(_contexts)]
Size = Annotated[int, BeforeValidator(parse_size)]
NameOrPath = Annotated[str, BeforeValidator(_text)]
Switch = Annotated[Literal["auto", "yes", "no"], BeforeValidator(yes_or_no)]
Repeated = Annotated[tuple[str, ...], BeforeValidator(_listed)]
# In Python, a method or a task may also be the object itself. `plugins.py` checks that it is of the right class.
Methods = Annotated[tuple[str | InstanceOf[BaseModel], ...], BeforeValidator(_listed), Field(min_length=1)]


def option(default: Any, text: str, metavar: str | None = None) -> Any:
    return Field(default, description=text, title=metavar)


def _as_in(kind: type[BaseModel], name: str) -> Any:
    return copy.copy(kind.model_fields[name])


class Options(BaseModel):
    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate what a user gave, turning the first fault into one message."""
        if "vram" in values:
            if "memory" in values:
                raise EvalkitError("--vram is another name for --memory. Give one of them.")
            values = {("memory" if name == "vram" else name): value for name, value in values.items()}
        try:
            return cls(**values)
        except pydantic.ValidationError as invalid:
            faults = invalid.errors()
        name = str(faults[0]["loc"][0])
        flag = flag_of(name)
        if faults[0]["type"] == "extra_forbidden":
            close = get_close_matches(name, cls.model_fields, n=1)
            raise EvalkitError(f"There is no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else ""))
        if faults[0]["type"] == "missing":
            raise EvalkitError(f"{flag} is needed. {cls.model_fields[name].description}")
        for fault in faults:
            if isinstance(cause := fault.get("ctx", {}).get("error"), EvalkitError):
                raise EvalkitError(f"{flag}: {cause}")
        reason = cls.model_fields[name].description if "literal" in faults[0]["type"] else faults[0]["msg"]
        raise EvalkitError(f"{flag} cannot be {values[name]!r}: {reason}")

    @classmethod
    def is_repeated(cls, name: str) -> bool:
        """Whether its flag is given once for each value, where other lists take commas."""
        return name in ("extend", "cache", "weights", "model_arg", "against")

    def without(self, names: Iterable[str]) -> Self:
        return self.model_copy(update={name: type(self).model_fields[name].default for name in names})

    def refuse(self, names: Iterable[str], circumstance: str) -> None:
        """Fail if any of these options was set, for it would be ignored."""
        for name in sorted(names):
            if getattr(self, name) != type(self).model_fields[name].default:
                raise EvalkitError(f"{flag_of(name)} does nothing {circumstance}. Leave it out.")


class TextOptions(Options):
    """Which text."""

    data: NameOrPath | tuple[str, ...] = option(
        "wikitext-103",
        "wikitext-103 (default), python-docs, pg19, a file, folder or glob, - for standard input, "
        "or a Hub data set (owner/name:configuration).",
        "DATA",
    )
    split: str | None = option(None, "The data set's split. Default: validation.", "SPLIT")
    limit: PositiveInt | None = option(None, "Use the first N documents only.", "N")
    field: str | None = option(
        None, "The column of texts, messages or token ids; or two, as PROMPT,COMPLETION.", "NAME"
    )
    encoding: Annotated[str, pydantic.AfterValidator(_encoding)] = option(
        "utf-8-sig", "Of your files. Default: UTF-8.", "NAME"
    )


class ModelOptions(Options):
    """Which model, and how it runs."""

    revision: str | None = option(None, "A branch, tag or commit of a Hub model.", "REV")
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")
    trained_ctx: Length | None = option(None, "The trained length, where the config is wrong.", "N")
    dtype: Literal["auto"] | Dtype = option(
        "auto",
        "f32; bf16, which is mixed to stay close to f32; bf16-native, the plain cast that a deployment runs; "
        "or auto (default): f32 under 2 billion parameters, else bf16.",
        "DTYPE",
    )
    memory: Size | None = option(None, "Bound the peak, as in 16GiB. Default: what is free.", "SIZE")
    extend: Methods = option(
        ("none",),
        "none; a position rule: self-extend, window, streaming, lm-infinite, rerope, leaky-rerope, dual-chunk or "
        "string; a RoPE scaling: linear, ntk, dynamic, yarn or llama3; or your own, as file.py:name. Settings follow, "
        "as in streaming:sinks=4,window=1k. Repeat it to compare, or list values, as in yarn:factor=2,4.",
        "METHOD",
    )
    cache: Methods = option(
        ("full",),
        "full (default); rounded: q8_0, q4_0 or kivi:bits=2; or with keys evicted: snapkv:keep=0.25, tova, knorm, "
        "keydiff, recent, random or your own, as file.py:name. Repeat it to compare.",
        "CACHE",
    )
    weights: Annotated[tuple[Literal["saved"] | Weights, ...], BeforeValidator(_weights), Field(min_length=1)] = option(
        ("saved",), "saved (default), or rounded at loading: q8_0 or q4_0. Repeat it to compare.", "TYPE"
    )
    device: str | None = option(None, "cpu, cuda, cuda:1, cuda:0,cuda:1 or mps. Default: the best.", "DEVICE")


class MeasureOptions(TextOptions, ModelOptions):
    """What every measuring command shares."""

    tokenizer: NameOrPath | None = option(None, "Take the tokenizer from another model or folder.", "NAME")
    name: str | None = option(None, "The model's name in records and tables.", "NAME")
    bos: Switch = option("auto", "auto, yes or no: start each window with a beginning-of-sequence token.", "WHEN")
    model_arg: Repeated = option((), "An argument for a factory. Repeat it for several.", "NAME=VALUE")
    served_model: str | None = option(None, "Which of a server's models, if it has several.", "NAME")
    key_env: str | None = option(None, "The environment variable that holds the server's API key.", "NAME")
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = option(
        None, "Requests to a server at once. Default: 8, or what its slots hold.", "N"
    )
    timeout: Annotated[float, BeforeValidator(parse_duration)] = option(
        600.0, "How long to wait for a server's answer, or for its return. Default: 10m.", "TIME"
    )
    out: Path | None = option(Path("results"), "The folder of records.", "DIR")
    publish_text: bool = option(False, "Keep your documents' names, excerpts and replies in the record itself.")
    force: bool = option(False, "Measure again even if there is a stored record.")
    progress: bool = option(True, "Show progress on stderr.")


# They do not carry over to another model.
OF_ONE_MODEL = ("revision", "name", "trained_ctx", "model_arg")
OF_A_SERVER = ("served_model", "key_env", "concurrency", "timeout")
OF_THIS_MACHINE = ("dtype", "memory", "device")


class ScoreOptions(MeasureOptions):
    ctx: Annotated[tuple[int, ...] | Literal["full"], BeforeValidator(_contexts_or_full)] | None = option(
        None,
        "Context lengths, as in 512,1k,2k; or full, to feed whole documents in pieces. "
        "Default: the trained length, at most 2048.",
        "N[,N...]",
    )
    stride: Length | None = option(
        None, "Tokens from one window to the next. Default: half the context; for full, pieces of 512.", "N"
    )
    protocol: Literal["sliding", "hf-guide", "gptq", "lm-eval", "llama-cpp"] = option(
        "sliding", "sliding (default), or a peer's, with its defaults: hf-guide, gptq, lm-eval or llama-cpp.", "NAME"
    )
    score_on: Literal["assistant", "all"] = option(
        "assistant", "Which tokens of chats, completions and labelled ids count: assistant (default) or all.", "PART"
    )
    chat: Switch = option("auto", "auto, yes or no: put a prompt and its completion in the chat template.", "WHEN")


class CompareOptions(ScoreOptions):
    against: Annotated[dict[str, Any], BeforeValidator(_changes)] = option(
        ...,
        "What differs in the second set-up, as in dtype=bf16-native or model=gpt2. Repeat it if several things do.",
        "NAME=VALUE",
    )


class CurveOptions(MeasureOptions):
    ctx: Contexts = option(..., "Context lengths, as in 256,1k,4k.", "N,N[,N...]")
    spans: PositiveInt = option(24, "How many spans of target tokens to score. Default: 24.", "N")
    targets: Length | None = option(
        None, "Target tokens in a span. Default: half the shortest context, at most 512.", "N"
    )
    seed: Annotated[int, Field(ge=0)] = option(0, "Seeds where the spans lie.", "N")
    key_model: NameOrPath | None = option(None, "The reference model that picks LongPPL's key tokens.", "MODEL")


class PromptOptions(MeasureOptions):
    """What the commands that ask questions share."""

    seed: int = option(0, "Seeds the questions and the generated haystack.", "N")
    chat: Switch = option("auto", "auto, yes or no: use the tokenizer's chat template.", "WHEN")
    max_new_tokens: Length | None = option(None, "The longest answer. Default: by the task.", "N")
    think: Length | None = option(None, "Let a thinking model think first, for at most N tokens.", "N")
    data: NameOrPath | tuple[str, ...] | None = option(  # type: ignore[assignment]
        None, "The haystack: any text that `score` takes. Default: generated text.", "DATA"
    )


class NeedleOptions(PromptOptions):
    ctx: Contexts | None = option(None, "Prompt lengths, as in 2k,4k,8k.", "N[,N...]")
    task: NameOrPath | InstanceOf[BaseModel] = option(
        "passkey",
        "passkey (default), catalogue, multi-key, multi-value, multi-query, chain, any task of `evalkit tasks`' suite, "
        "a file of your own needles or of RULER's samples, or your own class, as file.py:Name:setting=value.",
        "TASK",
    )
    depths: Annotated[tuple[float, ...], BeforeValidator(_depths)] = option(
        (0, 25, 50, 75, 100), "Depths in percent. Default: 0,25,50,75,100.", "D[,D...]"
    )
    trials: Annotated[int, Field(ge=1, le=10_000)] | None = option(None, "Trials in each cell. Default: 10.", "N")
    ruler_match: Literal["all", "part"] | None = option(
        None, "RULER's rule, all or part. Default: part if the path names a qa task.", "RULE"
    )


class TasksOptions(PromptOptions):
    ctx: Contexts | None = option(None, "Lengths, each of a prompt with its reply, as in 1k,4k,16k.", "N[,N...]")
    task: Annotated[tuple[str | InstanceOf[BaseModel], ...], BeforeValidator(_tasks), Field(min_length=1)] = option(
        ("suite",),
        "suite (default), one of its families or tasks, a file, folder or glob of ready samples, a .toml description, "
        "or your own class, as file.py:Name:setting=value. Repeat it for several.",
        "TASK",
    )
    within: Annotated[float, BeforeValidator(_points)] | None = option(
        None, "Go on until each length's mean is known to so many points. Default: 5, or all ready samples.", "POINTS"
    )
    time: Annotated[float, BeforeValidator(parse_duration)] | None = option(
        None, "Do the best that this time allows, as in 20m. Models and methods share it.", "TIME"
    )
    samples: Annotated[int, Field(ge=1, le=100_000)] | None = option(None, "So many of each task at each length.", "N")

    @classmethod
    def is_repeated(cls, name: str) -> bool:
        return name == "task" or super().is_repeated(name)


# What `evalkit plan --for` takes: the `kind` of a measure, and its options.
PLANNED: dict[str, type[MeasureOptions]] = {
    "score": ScoreOptions,
    "curve": CurveOptions,
    "needle": NeedleOptions,
    "tasks": TasksOptions,
}


def options_to_plan(command: str) -> type[MeasureOptions]:
    if command not in PLANNED:
        raise EvalkitError(f"--for cannot be {command!r}. Give one of {', '.join(PLANNED)}.")
    return PLANNED[command]


class EngineOptions(ModelOptions):
    """A model that another tool asks."""

    ctx: Annotated[Length, Field(ge=2)] | None = option(
        None, "The longest input. Longer prompts lose their start, as in lm-eval. Default: none is cut.", "N"
    )
    tokenizer: NameOrPath | None = _as_in(MeasureOptions, "tokenizer")
    bos: Switch = option("auto", "auto (as the tokenizer does), yes or no: start with a BOS token.", "WHEN")
    model_arg: Repeated = _as_in(MeasureOptions, "model_arg")
    progress: bool = _as_in(MeasureOptions, "progress")


def _names(value: str | Sequence[str]) -> Any:
    return [name.strip() for item in _items(value) for name in str(item).split(",") if name.strip()]


def _json(value: str | dict[str, Any]) -> Any:
    return json.loads(value) if isinstance(value, str) else value


class LmEvalOptions(EngineOptions):
    tasks: Annotated[tuple[str, ...], BeforeValidator(_names), Field(min_length=1)] = option(
        ..., "lm-eval's tasks, groups or tags, as in arc_easy,mmlu.", "NAME[,NAME...]"
    )
    num_fewshot: Annotated[int, Field(ge=0)] | None = option(None, "Examples in a prompt. Default: the task's.", "N")
    limit: PositiveInt | None = option(None, "Use the first N documents of each task only.", "N")
    apply_chat_template: bool = option(False, "Put prompts in the tokenizer's chat template.")
    include_path: Path | None = option(None, "A folder with task files of your own.", "DIR")
    metadata: Annotated[dict[str, Any], BeforeValidator(_json)] = option(
        {}, 'Settings for the tasks, as in {"max_seq_lengths": [8192]} for RULER.', "JSON"
    )
    output_path: Path | None = option(None, "A folder for lm-eval's files of results and samples.", "DIR")


class ShowOptions(Options):
    top: PositiveInt = option(10, "How many documents, tokens or replies to show. Default: 10.", "N")
    html: Path | None = option(None, "Write the text there, coloured by loss or by the difference.", "FILE")
    data: NameOrPath | tuple[str, ...] | None = option(None, "The record's text, if it cannot be found.", "DATA")
    tokenizer: NameOrPath | None = option(None, "The record's tokenizer, if it cannot be found.", "NAME")
    extend: Methods | None = option(None, "The record's method, if that is your own code.", "METHOD")
    cache: Methods | None = option(None, "The record's cache, if that is your own code.", "CACHE")
    model_arg: Repeated = _as_in(MeasureOptions, "model_arg")
    trust_remote_code: bool = _as_in(MeasureOptions, "trust_remote_code")
    key_env: str | None = _as_in(MeasureOptions, "key_env")
    memory: Size | None = _as_in(MeasureOptions, "memory")
    device: str | None = _as_in(MeasureOptions, "device")
    out: Path = option(Path("results"), "In Python, the folder of a record that is given as an object.", "DIR")
    progress: bool = _as_in(MeasureOptions, "progress")


class LeaderboardOptions(Options):
    out: Path = option(Path("results"), "The folder of records, tables and plots.", "DIR")
    format: Annotated[tuple[Literal["latex", "json", "svg", "pdf"], ...], BeforeValidator(_items)] = option(
        (), "Besides Markdown, CSV and PNG: tables as latex or json, and figures as svg or pdf.", "FORM[,FORM]"
    )
    check: bool = option(
        False, "Run and write nothing; fail if a table, figure or card is out of step with the records."
    )
    force: bool = option(False, "Run every entry again.")


DEFAULT_ENCODER = "all-MiniLM-L6-v2"
Rate = Annotated[float, Field(ge=0, le=10)]


class ConceptOptions(TextOptions):
    encoder: NameOrPath | None = option(None, f"Default: the model's own, else {DEFAULT_ENCODER}.", "NAME")
    ctx: Length | None = option(None, "Sentences in a window. Default: the model's own, else 32.", "N")
    stride: Length | None = option(None, "Sentences from one window to the next. Default: half a window.", "N")
    name: str | None = _as_in(MeasureOptions, "name")
    model_arg: Repeated = _as_in(MeasureOptions, "model_arg")
    device: str | None = _as_in(MeasureOptions, "device")
    out: Path | None = _as_in(MeasureOptions, "out")
    progress: bool = _as_in(MeasureOptions, "progress")


class TrainOptions(TextOptions):
    split: str | None = option(None, "The split to train on. Default: train.", "SPLIT")
    validation: NameOrPath | None = option(
        None, "The text to validate on. Default: WikiText's own split, else the end of --data, held out.", "DATA"
    )
    pretrained: bool = option(False, "Go on from the model's weights, not from fresh ones.")
    concepts: bool = option(False, "Train a concept model instead; it takes no --model.")
    encoder: NameOrPath = option(DEFAULT_ENCODER, f"For --concepts. Default: {DEFAULT_ENCODER}.", "NAME")
    steps: PositiveInt = option(1000, "Updates. Default: 1000.", "N")
    batch_size: PositiveInt = option(8, "Windows in an update. Default: 8.", "N")
    ctx: Annotated[Length, Field(ge=2)] | None = option(None, "Default: 1024 tokens, or 32 sentences.", "N")
    initial_lr: Rate = option(1e-5, "The learning rate at the start. Default: 1e-5.", "RATE")
    peak_lr: Annotated[Rate, Field(gt=0)] = option(6e-4, "After the warm-up. Default: 6e-4.", "RATE")
    final_lr: Rate = option(6e-5, "The floor of the cosine decay. Default: 6e-5.", "RATE")
    warmup: Annotated[int, Field(ge=0)] | None = option(None, "Steps of warm-up. Default: a twentieth.", "N")
    eval_every: PositiveInt | None = option(None, "Steps between reports and checkpoints. Default: a tenth.", "N")
    seed: Annotated[int, Field(ge=0, lt=2**32)] = option(0, "Seeds the weights and the order of the text.", "N")
    run_dir: Path | None = option(None, "The run's folder. Default: runs/NAME.", "DIR")
    device: Literal["cpu", "cuda", "mps"] | None = option(None, "cpu, cuda or mps. Default: the best.", "DEVICE")
    name: str | None = _as_in(MeasureOptions, "name")
    revision: str | None = _as_in(MeasureOptions, "revision")
    tokenizer: NameOrPath | None = _as_in(MeasureOptions, "tokenizer")
    trust_remote_code: bool = _as_in(MeasureOptions, "trust_remote_code")
    out: Path | None = _as_in(MeasureOptions, "out")
    progress: bool = _as_in(MeasureOptions, "progress")
