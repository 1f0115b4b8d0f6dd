"""The protocols: each one's text, defaults and windows. `docs/protocols.md` sets them side by side."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from evalkit.corpus.sources import View
from evalkit.errors import EvalkitError
from evalkit.measures.windows import Window
from evalkit.options import WHOLE_DOCUMENTS, ScoreOptions
from evalkit.records.schema import ScoreSettings

# From a document's length, the context, the stride, and whether there is a BOS.
Layout = Callable[[int, int, int, bool], Iterator[Window]]


def sliding(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    """Every token is scored once, except the first when no BOS comes before it."""
    step, start, unscored = min(stride, ctx - 1), 0, 0 if bos else 1
    while unscored < length:
        stop = min(start + ctx - bos, length)
        yield Window(start, stop, range(unscored, stop), bos)
        start, unscored = start + step, stop


def whole(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    """The document is one window, however long. It has no `ctx`, and the back end reads it in pieces of `stride`."""
    if scored := range(0 if bos else 1, length):
        yield Window(0, length, scored, bos)


def _in_stream(start: int, stop: int, first_scored: int, bos: bool) -> Window:
    """A window placed in a stream that has a BOS at its very start only."""
    return Window(max(0, start - bos), stop - bos, range(first_scored - bos, stop - bos), bos and start == 0)


def hf_guide(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    done = 0
    for start in range(0, length + bos, stride):
        stop, first = min(start + ctx, length + bos), max(done, start + 1)
        if first < stop:
            yield _in_stream(start, stop, first, bos)
        if (done := stop) == length + bos:
            return


def gptq(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    for start in range(0, length + bos - ctx + 1, ctx):
        yield _in_stream(start, start + ctx, start + 1, bos)


def llama_cpp(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    """The BOS takes the place of each chunk's first token."""
    for start in range(0, length + bos - ctx + 1, ctx):
        if scored := range(start + ctx // 2 + 1 - bos, start + ctx - bos):
            yield Window(start, start + ctx - bos, scored, bos)


def lm_eval(length: int, ctx: int, stride: int, bos: bool) -> Iterator[Window]:
    """A window's last target is not among its inputs, and the last window is stretched back to full length."""
    done = 0 if bos else 1
    stop = min(ctx + done, length)
    while done < stop:
        start = stop - 1 - ctx
        yield Window(max(0, start), stop - 1, range(done, stop), bos and start < 0)
        done, stop = stop, min(stop + stride, length)


@dataclass(frozen=True)
class Protocol:
    layout: Layout
    view: View
    split: str
    largest_ctx: int | None  # The default context is the trained length, up to this.
    default_stride: Callable[[int], int]
    bos: Literal["if used", "if added", "always"]
    has_stride: bool = True
    marks_are_text: bool = True  # Text that spells a special token is not read as that token.
    in_pieces: bool = False

    @property
    def is_one_document(self) -> bool:
        return self.view in ("rows", "raw")


PROTOCOLS = {
    "sliding": Protocol(sliding, "documents", "validation", 2048, lambda ctx: ctx // 2, "if used"),
    "hf-guide": Protocol(hf_guide, "rows", "test", None, lambda ctx: min(512, ctx), "if added", marks_are_text=False),
    "gptq": Protocol(gptq, "rows", "test", 2048, lambda ctx: ctx, "if added", has_stride=False, marks_are_text=False),
    "lm-eval": Protocol(lm_eval, "pages", "test", None, lambda ctx: ctx, "always", marks_are_text=False),
    "llama-cpp": Protocol(llama_cpp, "raw", "test", 512, lambda ctx: ctx, "if added", has_stride=False),
}
_WHOLE_DOCUMENTS = replace(PROTOCOLS["sliding"], layout=whole, default_stride=lambda _: 512, in_pieces=True)


def protocol_of(asked: ScoreOptions | ScoreSettings) -> Protocol:
    """Commands and records spell the protocol of whole documents as `sliding` with `--ctx full`."""
    if asked.ctx == WHOLE_DOCUMENTS and asked.protocol != "sliding":
        raise EvalkitError(f"The {asked.protocol} protocol has windows of a set length. Give --ctx a number.")
    return _WHOLE_DOCUMENTS if asked.ctx == WHOLE_DOCUMENTS else PROTOCOLS[asked.protocol]
