"""The calls' keywords, for editors and type checkers. `make keywords` writes this from `options.py`."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, Required, TypedDict

lazy from evalkit.task.interface import Task


class TextKeywords(TypedDict, total=False):
    data: str | Path | Sequence[str]
    """wikitext-103 (default), python-docs, pg19, a file, folder or glob, - for standard input, or a Hub data set
    (owner/name:configuration)."""
    split: str | None
    """The data set's split. Default: validation."""
    limit: int | None
    """Use the first N documents only."""
    field: str | None
    """The column of texts, messages or token ids; or two, as PROMPT,COMPLETION."""
    encoding: str
    """Of your files. Default: UTF-8."""


class ModelKeywords(TypedDict, total=False):
    revision: str | None
    """A branch, tag or commit of a Hub model."""
    trust_remote_code: bool
    """Run the Python code that comes with the model."""
    trained_ctx: str | int | None
    """The trained length, where the config is wrong."""
    dtype: Literal["auto"] | Literal["f32", "bf16", "bf16-native"]
    """f32; bf16, which is mixed to stay close to f32; bf16-native, the plain cast that a deployment runs; or auto
    (default): f32 under 2 billion parameters, else bf16."""
    memory: str | int | None
    """Bound the peak, as in 16GiB. Default: what is free."""
    vram: str | int | None
    """Bound the peak, as in 16GiB. Default: what is free."""
    device: str | None
    """cpu, cuda, cuda:1, cuda:0,cuda:1 or mps. Default: the best."""


class MeasureKeywords(TextKeywords, ModelKeywords, total=False):
    name: str | None
    """The model's name in records and tables."""
    bos: bool | Literal["auto", "yes", "no"]
    """auto, yes or no: start each window with a beginning-of-sequence token."""
    model_arg: str | Sequence[str]
    """An argument for a factory. Repeat it for several."""
    served_model: str | None
    """Which of a server's models, if it has several."""
    key_env: str | None
    """The environment variable that holds the server's API key."""
    concurrency: int | None
    """Requests to a server at once. Default: 8, or what its slots hold."""
    timeout: str | float
    """How long to wait for a server's answer, or for its return. Default: 10m."""
    out: str | Path | None
    """The folder of records."""
    publish_text: bool
    """Keep your documents' names, excerpts and replies in the record itself."""
    force: bool
    """Measure again even if there is a stored record."""
    progress: bool
    """Show progress on stderr."""


class ScoreKeywords(MeasureKeywords, total=False):
    stride: str | int | None
    """Tokens from one window to the next. Default: half the context; for full, pieces of 512."""
    protocol: Literal["sliding", "hf-guide", "gptq", "lm-eval", "llama-cpp"]
    """sliding (default), or a peer's, with its defaults: hf-guide, gptq, lm-eval or llama-cpp."""
    score_on: Literal["assistant", "all"]
    """Which tokens of chats, completions and labelled ids count: assistant (default) or all."""
    chat: bool | Literal["auto", "yes", "no"]
    """auto, yes or no: put a prompt and its completion in the chat template."""


class CompareKeywords(ScoreKeywords, total=False):
    against: Required[dict[str, Any] | str | Iterable[str]]
    """What differs in the second set-up, as in dtype=bf16-native or model=gpt2. Repeat it if several things do."""


class CurveKeywords(MeasureKeywords, total=False):
    ctx: Required[int | str | Iterable[int | str]]
    """Context lengths, as in 256,1k,4k."""
    spans: int
    """How many spans of target tokens to score. Default: 24."""
    targets: str | int | None
    """Target tokens in a span. Default: half the shortest context, at most 512."""
    seed: int
    """Seeds where the spans lie."""
    key_model: str | Path | None
    """The reference model that picks LongPPL's key tokens."""


class PromptKeywords(MeasureKeywords, total=False):
    seed: int
    """Seeds the questions and the generated haystack."""
    chat: bool | Literal["auto", "yes", "no"]
    """auto, yes or no: use the tokenizer's chat template."""
    max_new_tokens: str | int | None
    """The longest answer. Default: by the task."""
    think: str | int | None
    """Let a thinking model think first, for at most N tokens."""


class NeedleKeywords(PromptKeywords, total=False):
    ctx: int | str | Iterable[int | str] | None
    """Prompt lengths, as in 2k,4k,8k."""
    task: str | Path | Task
    """passkey (default), catalogue, multi-key, multi-value, multi-query, chain, any task of `evalkit tasks`' suite,
    a file of your own needles or of RULER's samples, or your own class, as file.py:Name:setting=value."""
    depths: float | str | Iterable[float | str]
    """Depths in percent. Default: 0,25,50,75,100."""
    trials: int | None
    """Trials in each cell. Default: 10."""
    ruler_match: Literal["all", "part"] | None
    """RULER's rule, all or part. Default: part if the path names a qa task."""


class TasksKeywords(PromptKeywords, total=False):
    ctx: int | str | Iterable[int | str] | None
    """Lengths, each of a prompt with its reply, as in 1k,4k,16k."""
    task: str | Path | Task | Sequence[str | Path | Task]
    """suite (default), one of its families or tasks, a file, folder or glob of ready samples, a .toml description,
    or your own class, as file.py:Name:setting=value. Repeat it for several."""
    within: float | str | None
    """Go on until each length's mean is known to so many points. Default: 5, or all ready samples."""
    time: str | float | None
    """Do the best that this time allows, as in 20m. Models and methods share it."""
    samples: int | None
    """So many of each task at each length."""


class EngineKeywords(ModelKeywords, total=False):
    ctx: str | int | None
    """The longest input. Longer prompts lose their start, as in lm-eval. Default: none is cut."""
    bos: bool | Literal["auto", "yes", "no"]
    """auto (as the tokenizer does), yes or no: start with a BOS token."""
    model_arg: str | Sequence[str]
    """An argument for a factory. Repeat it for several."""
    progress: bool
    """Show progress on stderr."""


class LmEvalKeywords(EngineKeywords, total=False):
    tasks: Required[str | Sequence[str]]
    """lm-eval's tasks, groups or tags, as in arc_easy,mmlu."""
    num_fewshot: int | None
    """Examples in a prompt. Default: the task's."""
    limit: int | None
    """Use the first N documents of each task only."""
    apply_chat_template: bool
    """Put prompts in the tokenizer's chat template."""
    include_path: str | Path | None
    """A folder with task files of your own."""
    metadata: str | dict[str, Any]
    """Settings for the tasks, as in {"max_seq_lengths": [8192]} for RULER."""
    output_path: str | Path | None
    """A folder for lm-eval's files of results and samples."""


class ShowKeywords(TypedDict, total=False):
    top: int
    """How many documents, tokens or replies to show. Default: 10."""
    html: str | Path | None
    """Write the text there, coloured by loss or by the difference."""
    data: str | Path | Sequence[str] | None
    """The record's text, if it cannot be found."""
    model_arg: str | Sequence[str]
    """An argument for a factory. Repeat it for several."""
    trust_remote_code: bool
    """Run the Python code that comes with the model."""
    key_env: str | None
    """The environment variable that holds the server's API key."""
    memory: str | int | None
    """Bound the peak, as in 16GiB. Default: what is free."""
    vram: str | int | None
    """Bound the peak, as in 16GiB. Default: what is free."""
    device: str | None
    """cpu, cuda, cuda:1, cuda:0,cuda:1 or mps. Default: the best."""
    out: str | Path
    """In Python, the folder of a record that is given as an object."""
    progress: bool
    """Show progress on stderr."""


class LeaderboardKeywords(TypedDict, total=False):
    out: str | Path
    """The folder of records, tables and plots."""
    format: str | float | Iterable[Any]
    """Besides Markdown, CSV and PNG: tables as latex or json, and figures as svg or pdf."""
    check: bool
    """Run and write nothing; fail if a table, figure or card is out of step with the records."""
    force: bool
    """Run every entry again."""


class ConceptKeywords(TextKeywords, total=False):
    encoder: str | Path | None
    """Default: the model's own, else all-MiniLM-L6-v2."""
    ctx: str | int | None
    """Sentences in a window. Default: the model's own, else 32."""
    stride: str | int | None
    """Sentences from one window to the next. Default: half a window."""
    name: str | None
    """The model's name in records and tables."""
    model_arg: str | Sequence[str]
    """An argument for a factory. Repeat it for several."""
    device: str | None
    """cpu, cuda, cuda:1, cuda:0,cuda:1 or mps. Default: the best."""
    out: str | Path | None
    """The folder of records."""
    progress: bool
    """Show progress on stderr."""


class TrainKeywords(TextKeywords, total=False):
    validation: str | Path | None
    """The text to validate on. Default: WikiText's own split, else the end of --data, held out."""
    pretrained: bool
    """Go on from the model's weights, not from fresh ones."""
    concepts: bool
    """Train a concept model instead; it takes no --model."""
    encoder: str | Path
    """For --concepts. Default: all-MiniLM-L6-v2."""
    steps: int
    """Updates. Default: 1000."""
    batch_size: int
    """Windows in an update. Default: 8."""
    ctx: str | int | None
    """Default: 1024 tokens, or 32 sentences."""
    initial_lr: float
    """The learning rate at the start. Default: 1e-5."""
    peak_lr: float
    """After the warm-up. Default: 6e-4."""
    final_lr: float
    """The floor of the cosine decay. Default: 6e-5."""
    warmup: int | None
    """Steps of warm-up. Default: a twentieth."""
    eval_every: int | None
    """Steps between reports and checkpoints. Default: a tenth."""
    seed: int
    """Seeds the weights and the order of the text."""
    run_dir: str | Path | None
    """The run's folder. Default: runs/NAME."""
    device: Literal["cpu", "cuda", "mps"] | None
    """cpu, cuda or mps. Default: the best."""
    name: str | None
    """The model's name in records and tables."""
    revision: str | None
    """A branch, tag or commit of a Hub model."""
    tokenizer: str | Path | None
    """Take the tokenizer from another model or folder."""
    trust_remote_code: bool
    """Run the Python code that comes with the model."""
    out: str | Path | None
    """The folder of records."""
    progress: bool
    """Show progress on stderr."""
