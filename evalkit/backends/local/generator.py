"""Prompts to greedy replies, and the loss of the right answer. What prompts share is computed once."""

from collections import abc, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

import numpy as np
import torch
from torch import Tensor

from evalkit.backends.local.engine import Engine
from evalkit.backends.local.prefix_cache import PrefixCache
from evalkit.backends.local.prompt_order import places_to_bookmark, reading_order, shared_length
from evalkit.backends.requests import Batch, GenerateRequest, Reply
from evalkit.corpus.documents import Ids
from evalkit.kernels.operators import upload

_DECODING_COST = 256  # Writing a reply takes about as long as reading this many tokens of a prompt.
# It yields a sequence whenever it needs the token after it, and is sent that token. So replies can wait for each other.
_Writer = abc.Generator[Ids, int, Reply]


@dataclass
class _Row:
    """A reply that is being written."""

    cache: PrefixCache
    writer: _Writer
    so_far: Ids | None = None
    reply: Reply | None = None

    def go_on(self, token: int | None = None) -> None:
        try:
            self.so_far = next(self.writer) if token is None else self.writer.send(token)
        except StopIteration as end:
            self.reply = end.value


class Generator:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._length_class = 0  # Of the prompt that the cache holds.
        self._bookmarks: dict[bytes, int] = {}  # By request: how much of its prompt those after it start with.

    def batches(self, requests: Sequence[GenerateRequest]) -> list[Batch]:
        body, size = self.engine.body, self.engine.plan.replies
        by_class: dict[int, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            by_class[body.length_class(len(request.tokens))].append(index)
        order = [alike[at] for alike in by_class.values() for at in reading_order([requests[i].tokens for i in alike])]
        prompts = [requests[index].tokens for index in order]
        shared = [0, *(shared_length(*pair) for pair in pairwise(prompts))]
        for index, place in zip(order, places_to_bookmark(shared), strict=True):
            self._bookmarks.setdefault(requests[index].id, place)
        costs = [len(prompt) - known + _DECODING_COST for prompt, known in zip(prompts, shared, strict=True)]
        return [Batch(order[at : at + size], sum(costs[at : at + size])) for at in range(0, len(order), size)]

    def run(self, requests: Sequence[GenerateRequest]) -> list[Reply]:
        try:
            return self._replies(requests)
        except FloatingPointError:  # Said in the way that every measure says it: by losses that are not finite.
            nothing = np.empty(0, np.int32)
            return [Reply(np.full(len(request.targets), np.nan, np.float32), nothing, nothing) for request in requests]

    def _replies(self, requests: Sequence[GenerateRequest]) -> list[Reply]:
        """Prompts are read one after another, and then their replies are decoded together."""
        # The engine keeps the caches between batches, so that a step down frees them. They are taken out meanwhile:
        # after a failure midway, they must not be used again.
        engine, rows = self.engine, list[_Row]()
        cache, engine.caches = engine.caches[-1] if engine.caches else engine.new_cache(), []
        for request in requests:
            if rows and not rows[-1].reply:  # That reply still needs its cache.
                cache = cache.fork()
            rows.append(_Row(cache, self._write(cache, request)))
            rows[-1].go_on()
        while waiting := [row for row in rows if not row.reply]:
            for row, token in zip(waiting, self._next_tokens(waiting), strict=True):
                row.go_on(token)
        engine.caches = [row.cache for row in rows]
        return [row.reply for row in rows if row.reply]

    def _write(self, cache: PrefixCache, request: GenerateRequest) -> _Writer:
        head, body, prompt, right = self.engine.head, self.engine.body, request.tokens, request.targets
        self.engine.require_known_tokens(request)
        length_class = body.length_class(len(prompt))
        if length_class != self._length_class or body.fast_paths.depends_on_length:
            cache.forget()
        self._length_class = length_class

        thought, bookmark = list[int](), self._bookmarks.get(request.id, 0)
        if thinking := request.thinking:
            thought = self._likeliest(cache.read(prompt, len(prompt) - 1, bookmark))
            while len(thought) < thinking.most_tokens and not thinking.is_over(thought):
                thought.append((yield _joined(prompt, thought)))
            prompt = _joined(prompt, thinking.closed(thought))

        # The right answer is read along with the prompt, which gives its loss. Each of its tokens must be predicted
        # as from an input that ends before it. Where RoPE changes with the length, that takes one pass for each
        # class of lengths; otherwise there is just one.
        with_answer = np.concatenate([prompt, right])
        passes = [list(run) for _, run in groupby(range(len(prompt), len(with_answer) + 1), body.length_class)]
        passes = [lengths for lengths in passes if lengths[0] < len(with_answer)]
        hidden = torch.cat([cache.read(with_answer[: lengths[-1]], lengths[0] - 1, bookmark) for lengths in passes])
        losses = head.losses(hidden[: len(right)], upload(torch.from_numpy(right.astype(np.int64)), hidden.device))
        likeliest = self._likeliest(hidden)

        reply: list[int] = []
        while len(reply) < request.max_new_tokens and not (reply and request.is_settled(reply)):
            # For as long as the reply agrees with the right answer, that pass has decoded it already.
            is_known = len(reply) < len(likeliest) and reply == right[: len(reply)].tolist()
            reply.append(likeliest[len(reply)] if is_known else (yield _joined(prompt, reply)))
        return Reply(losses, np.array(reply, np.int32), np.array(thought, np.int32))

    def _next_tokens(self, rows: list[_Row]) -> list[int]:
        sequences = [row.so_far for row in rows if row.so_far is not None]
        if len(rows) == 1:
            return self._likeliest(rows[0].cache.read(sequences[0], len(sequences[0]) - 1))
        return self._likeliest(PrefixCache.read_together([row.cache for row in rows], sequences))

    def _likeliest(self, hidden: Tensor) -> list[int]:
        top, tokens = self.engine.head.logits(hidden).max(-1)
        if -1 in (found := torch.where(top.isfinite(), tokens, -1).tolist()):
            raise FloatingPointError
        return found


def _joined(prompt: Ids, written: list[int]) -> Ids:
    return np.concatenate([prompt, np.array(written, np.int32)])
