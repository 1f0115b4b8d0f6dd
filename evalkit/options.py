"""Every option, declared once. The CLI's flags and the API's keywords are both made from these classes."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError

from evalkit.errors import EvalkitError
from evalkit.units import parse_length, parse_size

Dtype = Literal["f32", "bf16", "bf16-native"]


def _items(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split(",")
    return list(value) if isinstance(value, Iterable) else [value]


def _contexts(value: Any) -> list[int]:
    items = _items(value)
    lengths = sorted({parse_length(item) for item in items})
    if not lengths or lengths[0] < 2:
        raise EvalkitError("A context needs at least 2 tokens: one to read and one to predict.")
    if isinstance(value, str) and len(items) > 1 and any(item.strip().startswith("0") for item in items):
        raise EvalkitError(f"Commas separate lengths in {value!r}. Write 2048, not 2,048.")
    return lengths


def _bos(value: Any) -> Any:
    return ("yes" if value else "no") if isinstance(value, bool) else value


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


Length = Annotated[int, BeforeValidator(parse_length)]
Contexts = Annotated[tuple[int, ...], BeforeValidator(_contexts)]
Size = Annotated[int, BeforeValidator(parse_size)]
NameOrPath = Annotated[str, BeforeValidator(_text)]
Repeated = Annotated[tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


def option(default: Any, text: str, metavar: str | None = None) -> Any:
    return Field(default, description=text, title=metavar)


class ModelOptions(BaseModel):
    """Which model, and how it runs."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    revision: str | None = option(None, "A branch, tag or commit of a Hub model.", "REV")
    trust_remote_code: bool = option(False, "Run the Python code that comes with the model.")
    trained_ctx: Length | None = option(None, "The trained length, where the config is wrong.", "N")
    dtype: Literal["auto"] | Dtype = option(
        "auto", "auto (f32 under 2 billion parameters, else bf16), f32, bf16 or bf16-native.", "DTYPE"
    )
    memory: Size | None = option(None, "Bound the peak, as in 16GiB. Default: what is free.", "SIZE")
    extend: Repeated = option(
        ("none",),
        "none, self-extend, self-extend:group=8,window=1024, linear, ntk, dynamic, yarn, yarn:factor=4 "
        "or file.py:function. Repeat it to compare.",
        "METHOD",
    )
    device: str | None = option(None, "cpu, cuda, cuda:1, cuda:0,cuda:1 or mps. Default: the best.", "DEVICE")

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate what a user gave, turning the first fault into one message."""
        if "vram" in values:
            values = {("memory" if name == "vram" else name): value for name, value in values.items()}
        try:
            return cls(**values)
        except ValidationError as invalid:
            faults = invalid.errors()
        name = str(faults[0]["loc"][0])
        flag = "--" + name.replace("_", "-")
        if faults[0]["type"] == "extra_forbidden":
            close = get_close_matches(name, cls.model_fields, n=1)
            raise EvalkitError(
                f"There is no option {name!r}." + (f" Did you mean {close[0]!r}?" if close else "")
            )
        if faults[0]["type"] == "missing":
            raise EvalkitError(f"{flag} is needed. {cls.model_fields[name].description}")
        for fault in faults:
            if isinstance(cause := fault.get("ctx", {}).get("error"), EvalkitError):
                raise EvalkitError(f"{flag}: {cause}")
        reason = cls.model_fields[name].description if "literal" in faults[0]["type"] else faults[0]["msg"]
        raise EvalkitError(f"{flag} cannot be {values[name]!r}: {reason}")


class MeasureOptions(ModelOptions):
    """What every measuring command shares."""

    tokenizer: NameOrPath | None = option(None, "Take the tokenizer from another model or folder.", "NAME")
    name: str | None = option(None, "The model's name in records and tables.", "NAME")
    bos: Annotated[Literal["auto", "yes", "no"], BeforeValidator(_bos)] = option(
        "auto", "auto, yes or no: start each window with a beginning-of-sequence token.", "WHEN"
    )
    data: NameOrPath | tuple[str, ...] = option(
        "wikitext-103", "wikitext-103, python-docs, pg19 or a file.", "DATA"
    )
    split: str | None = option(None, "The data set's split. Default: validation.", "SPLIT")
    limit: PositiveInt | None = option(None, "Use the first N documents only.", "N")
    out: Path | None = option(Path("results"), "The folder of records.", "DIR")
    force: bool = option(False, "Measure again even if there is a stored record.")
    progress: bool = option(True, "Show progress on stderr.")


class ScoreOptions(MeasureOptions):
    ctx: Contexts | None = option(
        None, "Context lengths, as in 512,1k,2k. Default: the trained length, at most 2048.", "N[,N...]"
    )
    stride: Length | None = option(
        None, "Tokens from one window to the next. Default: half the context.", "N"
    )
    protocol: Literal["sliding"] = option("sliding", "sliding.", "NAME")


class PlanOptions(ModelOptions):
    ctx: Length | None = option(None, "The context length. Default: the trained length, at most 2048.", "N")
