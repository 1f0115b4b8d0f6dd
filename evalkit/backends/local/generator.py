"""Prompts to greedy replies, and the loss of the right answer. What prompts share is computed once."""

from collections import abc, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from evalkit.backends.local.engine import Engine
from evalkit.backends.local.prefix_cache import Branch, PrefixCache, read_together
from evalkit.backends.prompt_order import Group, groups_of, places_to_bookmark, reading_order, shared_length
from evalkit.backends.requests import Batch, GenerateRequest, Losses, Reply
from evalkit.corpus.documents import Ids
from evalkit.errors import EvalkitError
from evalkit.kernels.operators import upload

_DECODING_COST = 256  # Writing a reply takes about as long as reading this many tokens of a prompt.
_LOGIT_ROWS = 64  # So many positions at a time get all their logits.
_NOTHING = np.empty(0, np.int32)


class _Read(NamedTuple):
    """A reply needs the model's output at `tokens[first:]`. The first of those positions are to predict `targets`."""

    tokens: Ids
    first: int
    targets: Ids = _NOTHING
    is_step: bool = False  # It only adds one token to the last read.


class _Seen(NamedTuple):
    likeliest: list[int]
    losses: Losses


# It yields whatever it needs read, and is sent the outcome. So replies can wait for each other, and share passes.
_Writer = abc.Generator[_Read, _Seen, Reply]


@dataclass
class _Row:
    """A reply that is being written."""

    cache: PrefixCache | Branch
    writer: _Writer
    bookmark: int = 0
    reply: Reply | None = None

    def __post_init__(self) -> None:
        self.read = next(self.writer)

    def go_on(self, seen: _Seen) -> None:
        try:
            self.read = self.writer.send(seen)
        except StopIteration as end:
            self.reply = end.value
            if isinstance(self.cache, Branch):
                self.cache.forget()


class Generator:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._length_class = 0  # Of the prompt that the cache holds.
        self._bookmarks: dict[bytes, int] = {}  # By request: how much of its prompt those after it start with.

    def batches(self, requests: Sequence[GenerateRequest]) -> list[Batch]:
        """Each has as many groups as there is room for: for their caches, and for their branches."""
        body, plan = self.engine.body, self.engine.plan
        by_class: dict[int, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_class[body.length_class(len(request.tokens))].append(index)
        order = [alike[at] for alike in by_class.values() for at in reading_order([requests[i].tokens for i in alike])]
        prompts = [requests[index].tokens for index in order]
        shared = [0, *(shared_length(*pair) for pair in pairwise(prompts))]
        for index, place in zip(order, places_to_bookmark(shared), strict=True):
            self._bookmarks.setdefault(requests[index].id, place)
        costs = [len(prompt) - known for prompt, known in zip(prompts, shared, strict=True)]
        batches: list[list[Group]] = []
        for group in groups_of([requests[index] for index in order], plan.branch_tokens, self.engine.context_of):
            fuller = [*batches[-1], group] if batches else []
            if fuller and len(fuller) <= plan.replies and sum(each.slots for each in fuller) <= plan.branch_tokens:
                batches[-1] = fuller
            else:
                batches.append([group])
        spans = [(slice(groups[0].members.start, groups[-1].members.stop), len(groups)) for groups in batches]
        return [Batch(order[span], sum(costs[span]) + count * _DECODING_COST) for span, count in spans]

    def run(self, requests: Sequence[GenerateRequest]) -> list[Reply]:
        try:
            return self._replies(requests)
        except FloatingPointError:
            if self.engine.plan.kernel_dtype == torch.float16:  # A NaN makes the worker try again with F32 kernels.
                return [Reply(np.full(1, np.nan, np.float32), _NOTHING, _NOTHING) for _ in requests]
            raise EvalkitError(
                "The model's logits are not finite, so it can write no reply. The weights may hold NaN or infinity; "
                "if they do not, try --dtype f32."
            ) from None

    def _replies(self, requests: Sequence[GenerateRequest]) -> list[Reply]:
        """Prompts are read one after another, and then their replies are decoded together."""
        # The engine keeps the caches between batches, so that a step down frees them. They are taken out meanwhile:
        # after a failure midway, they must not be used again.
        engine, rows, caches = self.engine, dict[int, _Row](), list[PrefixCache]()
        groups = list(groups_of(requests, engine.plan.branch_tokens, engine.context_of))
        # Start where most is remembered: this batch may ask more about a haystack of the last one.
        starts = product(engine.caches[::-1] or [engine.new_cache()], range(len(groups)))
        cache, first = max(starts, key=lambda pair: pair[0].knows(requests[groups[pair[1]].members.start].tokens))
        engine.caches, is_needed = [], False  # By a reply that is not finished.
        del starts
        for group in groups[first:] + groups[:first]:
            members = requests[group.members]
            caches.append(cache := cache.fork(members[0].tokens) if is_needed else cache)
            rows.update(enumerate(started := self._start(cache, members, group.trunk), group.members.start))
            is_needed = not started[-1].reply
        while waiting := [row for row in rows.values() if not row.reply]:
            for together in self._passes(waiting):
                self._read_together(together)
        engine.caches = caches
        return [reply for place in sorted(rows) if (reply := rows[place].reply)]

    def _start(self, cache: PrefixCache, requests: Sequence[GenerateRequest], trunk: int) -> list[_Row]:
        """Read a prompt, or the `trunk` tokens that several start with."""
        body, prompt, bookmark = self.engine.body, requests[0].tokens, self._bookmarks.get(requests[-1].id, 0)
        for request in requests:
            self.engine.require_known_tokens(request)
        length_class = body.length_class(len(prompt))
        if length_class != self._length_class or body.fast_paths.depends_on_length:
            cache.forget()
        self._length_class = length_class
        cache.evict_after(self.engine.context_of(requests[0]))
        if len(requests) > 1:
            cache.read(prompt[:trunk], trunk - 1, bookmark)
            return list(map(_Row, cache.branches(len(requests)), map(self._write, requests), strict=True))
        self._read_alone(row := _Row(cache, self._write(requests[0]), bookmark))
        while not (row.reply or row.read.is_step):
            self._read_alone(row)
        return [row]

    def _write(self, request: GenerateRequest) -> _Writer:
        prompt, right, thought = request.tokens, request.targets, list[int]()

        def after(written: list[int]) -> _Read:
            return _Read(_joined(prompt, written), len(prompt) + len(written) - 1, is_step=bool(written))

        if thinking := request.thinking:
            while not thought or (len(thought) < thinking.most_tokens and not thinking.is_over(thought)):
                thought += (yield after(thought)).likeliest
            prompt = _joined(prompt, thinking.closed(thought))

        # The right answer is read along with the prompt, which gives its loss. Each of its tokens must be predicted
        # as from an input that ends before it. Where RoPE changes with the length, that takes one pass for each
        # class of lengths; otherwise there is just one.
        with_answer, likeliest, losses = np.concatenate([prompt, right]), list[int](), [np.empty(0, np.float32)]
        for _, alike in groupby(range(len(prompt), len(with_answer) + 1), self.engine.body.length_class):
            if (lengths := list(alike))[0] < len(with_answer):
                targets = with_answer[lengths[0] : lengths[-1] + 1]
                seen = yield _Read(with_answer[: lengths[-1]], lengths[0] - 1, targets)
                likeliest += seen.likeliest
                losses.append(seen.losses)

        reply: list[int] = []
        while len(reply) < request.max_new_tokens and not (reply and request.is_settled(reply)):
            # For as long as the reply agrees with the right answer, that pass has decoded it already.
            is_known = len(reply) < len(likeliest) and reply == right[: len(reply)].tolist()
            reply += [likeliest[len(reply)]] if is_known else (yield after(reply)).likeliest
        written = (np.array(ids, np.int32) for ids in (reply, thought, likeliest[: len(right)]))
        return Reply(np.concatenate(losses), *written)

    def _passes(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        """The waiting rows, in sets that can share a pass."""
        together, tokens, most = list[_Row](), 0, self.engine.footprint.tokens(self.engine.plan)
        for row in rows:
            if isinstance(row.cache, PrefixCache) and not row.read.is_step:
                yield [row]
                continue
            new = row.cache.unread(*row.read[:2]) if isinstance(row.cache, Branch) else 1
            if together and tokens + new > most:
                yield together
                together, tokens = [], 0
            together.append(row)
            tokens += new
        if together:
            yield together

    def _read_alone(self, row: _Row) -> None:
        assert isinstance(row.cache, PrefixCache)
        self._tell([row], row.cache.read(*row.read[:2], 0 if row.read.is_step else row.bookmark))

    def _read_together(self, rows: list[_Row]) -> None:
        if len(rows) == 1 and isinstance(rows[0].cache, PrefixCache):
            self._read_alone(rows[0])
        else:
            self._tell(rows, read_together(self.engine.body, [(row.cache, *row.read[:2]) for row in rows]))

    def _tell(self, rows: list[_Row], hidden: Tensor) -> None:
        """`hidden` has the wanted positions of one row after another."""
        reads = [row.read for row in rows]
        starts = list(accumulate((len(read.tokens) - read.first for read in reads), initial=0))
        losses = np.zeros(len(hidden), np.float32)
        places = [at + place for at, read in zip(starts, reads, strict=False) for place in range(len(read.targets))]
        if places:
            pairs = np.stack([places, np.concatenate([read.targets for read in reads])])
            scored, targets = upload(torch.from_numpy(pairs.astype(np.int64)), hidden.device)
            losses[places] = self.engine.head.losses(hidden[scored], targets)
        likeliest = [token for part in hidden.split(_LOGIT_ROWS) for token in self._likeliest(part)]
        for row, (start, stop) in zip(rows, pairwise(starts), strict=True):
            row.go_on(_Seen(likeliest[start:stop], losses[start : start + len(row.read.targets)]))

    def _likeliest(self, hidden: Tensor) -> list[int]:
        top, tokens = self.engine.head.logits(hidden).max(-1)
        if -1 in (found := torch.where(top.isfinite(), tokens, -1).tolist()):
            raise FloatingPointError
        return found


def _joined(prompt: Ids, written: list[int]) -> Ids:
    return np.concatenate([prompt, np.array(written, np.int32)])
