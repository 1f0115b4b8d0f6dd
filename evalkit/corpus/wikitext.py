"""WikiText-103 (Merity et al., 2016): its lines from the Hub or a folder, and its articles."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from evalkit import hub
from evalkit.corpus.lm_eval_pages import pages
from evalkit.corpus.tables import parquet_rows
from evalkit.errors import EvalkitError
from evalkit.units import parse_path

REPO = "Salesforce/wikitext"
REVISION = "b08601e04326c79dfdd32d625aee71d232d685c3"
BLANK = " \n"

_FILES = {"validation": "wiki.valid.raw", "test": "wiki.test.raw", "train": "wiki.train.raw"}
_SHARDS = {"validation": 1, "test": 1, "train": 2}
SHA256 = {
    "validation": "4cd0f6876d07a413aa911261ff6d363c72d757d47f0fdd6015702014c89cb9c7",
    "test": "173c87a53759e0201f33e0ccf978e510c2042d7f2cb78229d9a50d79b9e7dd08",
}
_TITLE = re.compile(r" = [^=].* = \n")

_DETOKENISING_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"= =", "=="),
        (r"= =", "=="),  # Again, because matches cannot overlap: one pass leaves "= = =" as "== =".
        (r" ([',:;.])", r"\1"),
        (r"\[ ", "["),
        (r" \]", "]"),
        (r"\( ", "("),
        (r"([A-Za-z]) \(", r"\1("),
        (r" \)", ")"),
        (r" / ", "/"),
        (r" \$ ", " $"),
        (r" & ", "&"),
        (r" @([-,.])@ ", r"\1"),
        (r'" ([^"]*) "', r'"\1"'),
    ]
]


def lines(split: str) -> Iterable[str]:
    """A split's lines as the original archive has them, each with its newline."""
    if split not in _FILES:
        raise EvalkitError(f"WikiText-103 has no split {split!r}. Choose validation, test or train.")
    folder = os.environ.get("EVALKIT_DATA_DIR")
    found = _from_folder(parse_path(folder), split) if folder else _from_hub(split)
    if split not in SHA256:
        return found
    checked = list(found)
    if hashlib.sha256("".join(checked).encode()).hexdigest() != SHA256[split]:
        place = f"{_FILES[split]} in EVALKIT_DATA_DIR" if folder else f"The cached copy of {REPO}"
        raise EvalkitError(
            f"{place} is not WikiText-103's raw {split} split: its hash differs. Fetch it again, "
            "or score it as your own text with --data FILE."
        )
    return checked


def _from_folder(folder: Path, split: str) -> Iterator[str]:
    path = folder / _FILES[split]
    if not path.is_file():
        raise EvalkitError(
            f"EVALKIT_DATA_DIR is set, but there is no {path}. Point it at the folder of WikiText-103's "
            "raw files, or unset it to use the Hub."
        )
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        yield from file


def _from_hub(split: str) -> Iterator[str]:
    for shard in range(_SHARDS[split]):
        filename = f"wikitext-103-raw-v1/{split}-{shard:05}-of-{_SHARDS[split]:05}.parquet"
        try:
            path = hub.fetch(REPO, filename, REVISION, "dataset")
        except hub.HubError as error:
            raise EvalkitError(
                f"WikiText-103 cannot be had: {error}. Connect to the Hub, or set EVALKIT_DATA_DIR to a "
                f"folder that holds {_FILES[split]}, or use --data python-docs or --data FILE."
            ) from error
        yield from (row["text"] or BLANK for row in parquet_rows(path))


def articles(split: str) -> Iterator[str]:
    """Detokenised articles. One starts at a top-level title with a blank line on both sides."""
    article: list[str] = []
    started = False
    for line in lines(split):
        article.append(line)
        if line == BLANK and len(article) >= 3 and article[-3] == BLANK and _TITLE.fullmatch(article[-2]):
            if started:
                yield detokenise(article[:-2])
            article, started = article[-2:], True
    if started:
        yield detokenise(article)


def detokenise(article: list[str]) -> str:
    return "\n".join(_detokenise_line(line.strip()) for line in article)


def _detokenise_line(line: str) -> str:
    for pattern, replacement in _DETOKENISING_RULES:
        line = pattern.sub(replacement, line)
    return line


VIEWS: dict[str, Callable[[str], Iterable[str]]] = {
    "documents": articles,
    "pages": lambda split: pages(lines(split)),
    "rows": lambda split: ["\n\n".join("" if line == BLANK else line for line in lines(split))],
    "raw": lambda split: ["".join(lines(split)).removesuffix("\n")],
}
