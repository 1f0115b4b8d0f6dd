"""The part of a budget that is not the model's: what text and results take, and commands of several runs.

Each figure is for the worst case, in which every byte is a token. `benchmarks/budget.py` holds them to real peaks.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from evalkit.corpus.documents import Corpus
from evalkit.errors import BudgetError
from evalkit.models.tokens import Tokenizer
from evalkit.units import MIB

# Text is tokenised a chunk at a time, and its windows go to the runner a round at a time.
CHUNK_BYTES = 2**20
ROUND_TOKENS, ROUND_WINDOWS = 2**19, 2**13

_A_CHUNK_BYTE = 12  # The text, its bytes, and each token's id and edge.
# For each byte of the longest document, while its parts are joined and the document before it is still in hand.
# A ready token id counts as four bytes. A chat costs most, because its tokens are handled as Python objects.
_A_LONG_DOCUMENT_BYTE = {"text": 18, "token ids": 7, "labelled token ids": 7, "chats": 120}
_A_HAYSTACK_CHARACTER = 32  # A few copies of the text, and its tokens with their ends.
_A_ROUND_TOKEN = 24  # Its input, its place in the order of batches, and its results.
_A_WINDOW = 1500  # The Python objects round it.
_A_RECORDED_DOCUMENT = 320  # Its sums: in the tally, in the record, and as JSON.
# What one run leaves in the process for the next: library code, compiled kernels and gaps in the heap.
LEFT_BY_A_RUN = 96 * MIB

BYTES_A_TOKEN = 4.3  # In English prose. It serves for estimates of work, and never for a budget.
# The sizes of WikiText-103's validation split, for a rehearsal on a machine that cannot get that text.
TYPICAL_TEXT = Corpus("", None, None, "", 60, 1_100_000, 104_000, lambda: iter(()), [], frozenset(["text"]), 2 * MIB)


def for_tokenising(corpus: Corpus, tokenizer: Tokenizer) -> int:
    """To read the corpus and tokenise it a chunk at a time."""
    longest = max(_A_LONG_DOCUMENT_BYTE[kind] for kind in corpus.kinds) * corpus.longest_bytes
    chunk = _A_CHUNK_BYTE * min(corpus.bytes, CHUNK_BYTES) + longest
    return corpus.reading_bytes + chunk + tokenizer.working_bytes(corpus.bytes, corpus.longest_bytes)


def for_haystack(corpus: Corpus, tokenizer: Tokenizer, characters: int) -> int:
    """To take so many characters from the corpus's start, tokenise them, and cut prompts from them."""
    size = min(corpus.bytes, characters)
    reading = corpus.reading_bytes + _A_CHUNK_BYTE * corpus.longest_bytes
    return reading + _A_HAYSTACK_CHARACTER * size + tokenizer.working_bytes(size, size)


def for_prompts(tokens: int, prompts: int) -> int:
    """Their ids, and a copy by which they are sorted."""
    return 8 * tokens + 2 * _A_WINDOW * prompts


def for_requests(tokens: int, windows: int) -> int:
    return _A_ROUND_TOKEN * tokens + _A_WINDOW * windows


def for_scoring(corpus: Corpus, tokenizer: Tokenizer, window: int, strides: list[int], records: int) -> int:
    """`window` is the tokens that a round may run over its size by. `strides` has one for each context."""
    windows = ROUND_WINDOWS
    if not corpus.has_unscored_parts:  # A short text does not fill a round.
        windows = min(windows, sum(corpus.bytes // stride + corpus.documents for stride in strides))
    round_bytes = for_requests(min(ROUND_TOKENS + window, windows * window), windows)
    results = _A_RECORDED_DOCUMENT * corpus.documents * records
    return for_tokenising(corpus, tokenizer) + round_bytes + results


def in_turn[T](runs: Sequence[Callable[[dict[str, Any]], T]]) -> Iterator[T]:
    """Each run's result. If one does not fit, the budget that is named will do for those after it too.

    A run is called with changes to its options. To learn what it needs, it is given a budget that it must refuse.
    """
    for number, run in enumerate(runs):
        try:
            yield run({})
        except BudgetError as refusal:
            for later in runs[number + 1 :]:
                try:
                    later({"memory": 1, "progress": False})
                except BudgetError as later_refusal:
                    refusal.enough = max(refusal.enough, later_refusal.enough + LEFT_BY_A_RUN)
            raise
