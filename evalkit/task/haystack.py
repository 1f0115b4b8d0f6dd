"""Haystacks. A longer generated one begins with the shorter, and none holds anything that looks like an answer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from random import Random

from evalkit.corpus.documents import Corpus
from evalkit.corpus.sources import open_corpus
from evalkit.options import TextOptions

_MOST_CHARACTERS_A_TOKEN = 12
_WHO = (
    "the baker, the ferryman, a neighbour, the old teacher, the gardener, a young nurse, the miller, "
    "the postman, a traveller, the carpenter, the shepherd, a painter, the cook, the innkeeper"
)
_DID = (
    "carried, mended, painted, washed, counted, borrowed, found, sold, moved, admired, covered, "
    "polished, weighed, returned"
)
_WHAT = (
    "a wooden chair, the blue kettle, some ripe apples, a heavy basket, the garden gate, a wool blanket, "
    "the empty jars, a small boat, the kitchen table, some fresh bread, a brass lamp, the long ladder"
)
_WHERE = (
    "by the river, near the market, behind the barn, under the oak, at the harbour, in the square, "
    "beside the road, on the hill, outside the school, at the station"
)
_WHEN = (
    "In the morning, After lunch, Before the rain, Late that evening, On a cold day, At sunrise, "
    "Later that week, During the harvest, Soon afterwards, One spring"
)
_QUALITIES = "sturdy, compact, classic, folding, quiet, light, padded, portable, slim, handmade"
_MATERIALS = "oak, steel, cotton, glass, bamboo, copper, leather, ceramic, linen, rubber"
_GOODS = "lamp, stool, kettle, basket, shelf, mat, clock, bowl, backpack, mirror, tray, vase"
_REMARKS = (
    "Ships within a week, Sold in three colours, Easy to clean, Comes fully assembled, "
    "A favourite with students, Suits small rooms, Gift wrapping is offered"
)


def _pick(random: Random, choices: str) -> str:
    return random.choice(choices.split(", "))


def village(seed: int) -> Iterator[str]:
    random = Random(f"village {seed}")
    for sentence in count(1):
        when, who, did, what, where = (_pick(random, part) for part in (_WHEN, _WHO, _DID, _WHAT, _WHERE))
        yield f"{when}, {who} {did} {what} {where}." + ("\n" if sentence % 6 == 0 else " ")


def catalogue(seed: int) -> Iterator[str]:
    random = Random(f"catalogue {seed}")
    for number in count(1):
        product = " ".join(_pick(random, part) for part in (_QUALITIES, _MATERIALS, _GOODS))
        yield f"Item {number}: a {product}, {random.randrange(5, 100)} dollars. {_pick(random, _REMARKS)}.\n"


def take(pieces: Iterator[str], characters: int) -> str:
    taken, size = [], 0
    while size < characters and (piece := next(pieces, None)) is not None:
        taken.append(piece)
        size += len(piece)
    return "".join(taken)[:characters]


def characters_for(ctx: Sequence[int] | None) -> int:
    return max(ctx or [0]) * _MOST_CHARACTERS_A_TOKEN


def open_haystack(options: TextOptions, characters: int, filler: Iterator[str]) -> Corpus:
    """The filler; or of `--data`, as many documents from the start as the longest prompt may need."""
    if not options.data:
        options.refuse(["split", "limit", "field", "encoding"], "without --data")
        text = take(filler, characters)
        return replace(Corpus.survey("generated text", None, None, lambda: [text]), origin="built in")
    corpus = open_corpus(options.model_copy(update={"limit": options.limit or max(2000, characters // 200)}))
    while not options.limit and corpus.limit and corpus.bytes < characters:
        corpus = open_corpus(options.model_copy(update={"limit": 2 * corpus.limit * characters // corpus.bytes}))
    return corpus


def start_of(corpus: Corpus, characters: int) -> str:
    return take((text + "\n\n" for text in corpus.texts()), characters).lstrip()
