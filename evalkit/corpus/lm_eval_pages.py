"""WikiText as lm-evaluation-harness's `wikitext` task cuts and tidies it."""

import re
from collections.abc import Iterable, Iterator

from evalkit.corpus.documents import Page

_HEADING = re.compile(r"\s*= (?!=)(.* )?(?<!= )=\s*")
_OPENING, _CLOSING = "([{\"'", ")]}\"'"


def pages(lines: Iterable[str]) -> Iterator[Page]:
    """A page starts at any line that looks like a top-level title, as two formulas in the test split do."""
    page_lines: list[str] = []
    for line in lines:
        if _HEADING.fullmatch(line):
            yield _page("".join(page_lines).removesuffix("\n"))
            page_lines = []
        page_lines.append(line)
    yield _page("".join(page_lines))


def _page(raw: str) -> Page:
    page = Page(_tidy(raw))
    page.raw = raw
    return page


def _tidy(text: str) -> str:
    """The order matters: each step sees what the ones before it left."""
    text = text.replace("s '", "s'")
    for mark in "-,.":
        text = text.replace(f" @{mark}@ ", mark)
    for mark in ":;.!?,":
        text = text.replace(f" {mark} ", f"{mark} ")
    for opening, closing in zip(_OPENING, _CLOSING, strict=True):
        text = re.sub(
            rf"\{opening}[^\{closing}]*\{closing}", lambda pair: pair[0][0] + pair[0][1:-1].strip() + pair[0][-1], text
        )
    for level in (4, 3, 2):
        text = text.replace(" ".join("=" * level), "=" * level)
    for spaced, closed in ((" ° ", "°"), (" \n", "\n"), ("\n ", "\n"), (" N ", " 1 "), (" 's", "'s")):
        text = text.replace(spaced, closed)
    return text
