"""The order in which prompts are read, so that what they share is computed once."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from evalkit.corpus.documents import Ids

# Prompts that part within so many tokens of each other, as the trials of one needle do, share a bookmark.
NEARBY = 64


def shared_length(first: Ids, second: Ids) -> int:
    """Of the prefix that two sequences have in common."""
    length = min(len(first), len(second))
    differs = np.flatnonzero(first[:length] != second[:length])
    return int(differs[0]) if len(differs) else length


def reading_order(prompts: Sequence[Ids]) -> Iterator[int]:
    """Their indexes, depth first through the tree of their prefixes, so that no prefix comes up twice.

    Of the branches at a fork, the one that forks again latest goes last. Then the reading moves ever further along a
    shared haystack, and a cache that keeps only a window seldom has to go back to keys that have slid out.
    """
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes())
    shared = np.array([shared_length(prompts[first], prompts[second]) for first, second in pairwise(order)], int)
    branches = [(0, len(order))] if order else []  # Each is a range of `order`.
    while branches:
        start, stop = branches.pop()
        if stop - start == 1:
            yield order[start]
            continue
        inside = shared[start : stop - 1]
        cuts = start + 1 + np.flatnonzero(inside == inside.min())
        parts = pairwise([start, *cuts.tolist(), stop])
        branches += sorted(parts, key=lambda part: shared[part[0] : part[1] - 1].max(initial=0))[::-1]


def places_to_bookmark(shared: Sequence[int]) -> list[int]:
    """For each prompt, how much of it the next few will start from. `shared` is what each has of the one before."""
    places = [0] * len(shared)
    for index in reversed(range(len(shared) - 1)):
        following, later = shared[index + 1], places[index + 1]
        places[index] = later if following - NEARBY <= later < following else following
    return places
