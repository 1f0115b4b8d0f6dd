"""The order in which prompts are read, so that what they share is computed once."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from evalkit.backends.requests import GenerateRequest
from evalkit.corpus.documents import Ids

# Prompts that part within so many tokens of each other, as the trials of one needle do, share a bookmark.
NEARBY = 64
_LONGEST_BRANCH = 256  # With its right answer. A longer ending is read as quickly by itself.
_MOST_SLOTS = 4096  # In one group. Its attention goes over all of them for each token, to mask those of other branches.
_A_PASS = 48  # One more pass through the model costs about as much as reading so many tokens.
_MUCH_MORE = 16  # Prompts that share so many tokens beyond their group's trunk may be worth a group of their own.


class Group(NamedTuple):
    """Neighbouring requests that are read as branches of one trunk, or a request by itself."""

    members: slice
    trunk: int  # The tokens that they all start with.
    slots: int  # The most tokens that the branches can come to hold.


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


def groups_of(
    requests: Sequence[GenerateRequest], room: int, context_of: Callable[[GenerateRequest], int] = lambda _: 0
) -> Iterator[Group]:
    """The requests are in reading order. No group has more than `room` slots.

    `context_of` gives the tokens after which a cache evicts. The members of a group have those in their trunk.
    """
    start = 0
    while start < len(requests):
        group = Group(slice(start, start + 1), len(requests[start].tokens) - 1, 0)
        while group.members.stop < len(requests) and (larger := _with_next(group, requests, min(room, _MOST_SLOTS))):
            contexts = set(map(context_of, requests[larger.members]))
            if len(contexts) > 1 or contexts.pop() > larger.trunk:
                break
            group = larger
        yield group
        start = group.members.stop


def _with_next(group: Group, requests: Sequence[GenerateRequest], room: int) -> Group | None:
    members = requests[span := slice(group.members.start, group.members.stop + 1)]
    trunk = shared_length(members[0].tokens[: group.trunk], members[-1].tokens[:-1])
    lengths = [len(request.tokens) + len(request.targets) - trunk for request in members]
    slots = sum(lengths) + sum(request.most_written for request in members)
    read_again = (group.trunk - trunk) * (len(members) - 2)  # What the trunk loses, each branch must read.
    fits = trunk and max(*lengths, read_again) <= _LONGEST_BRANCH and slots <= room
    return Group(span, trunk, slots) if fits and not _starts_own_group(requests, span.stop - 1, trunk) else None


def _starts_own_group(requests: Sequence[GenerateRequest], first: int, trunk: int) -> bool:
    """Whether it and the next few share so much more than the trunk that a pass of their own pays, as choices do."""
    saved = 0
    for other in requests[first + 1 : first + 1 + _A_PASS // _MUCH_MORE]:
        if (more := shared_length(requests[first].tokens, other.tokens) - trunk) < _MUCH_MORE:
            break
        saved += more
    return saved >= _A_PASS
