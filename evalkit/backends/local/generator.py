"""Prompts to greedy replies, and the loss of the right answer. What prompts share is computed once."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from evalkit.backends.local.engine import Engine
from evalkit.backends.local.prefix_cache import PrefixCache, shared_length
from evalkit.backends.requests import Batch, GenerateRequest, Reply
from evalkit.corpus.documents import Ids

_DECODING_COST = 256  # Writing a reply takes about as long as reading this many tokens of a prompt.


class Generator:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._length_class = 0  # Of the prompt that the cache holds.

    def batches(self, requests: Sequence[GenerateRequest]) -> list[Batch]:
        """In this order each prompt has the most in common with the one before it, and no prefix comes up twice."""
        body, prompts = self.engine.body, [request.tokens for request in requests]
        batches, before = [], np.empty(0, np.int32)
        order = sorted(range(len(prompts)), key=lambda i: (body.length_class(len(prompts[i])), prompts[i].tobytes()))
        for index in order:
            batches.append(Batch([index], len(prompts[index]) - shared_length(before, prompts[index]) + _DECODING_COST))
            before = prompts[index]
        return batches

    def run(self, requests: Sequence[GenerateRequest]) -> list[Reply]:
        # The engine keeps the cache between batches, so that a step down frees it. It is taken out meanwhile:
        # after a failure midway, it must not be used again.
        engine = self.engine
        cache, engine.cache = engine.cache or engine.new_cache(), None
        replies = [self._reply(cache, request) for request in requests]
        engine.cache = cache
        return replies

    def _reply(self, cache: PrefixCache, request: GenerateRequest) -> Reply:
        head, body, prompt, right = self.engine.head, self.engine.body, request.tokens, request.targets
        self.engine.require_known_tokens(request)
        length_class = body.length_class(len(prompt))
        if length_class != self._length_class or body.fast_paths.depends_on_length:
            cache.forget()
        self._length_class = length_class

        thought: list[int] = []
        if thinking := request.thinking:
            while len(thought) < thinking.most_tokens and not thinking.is_over(thought):
                thought.append(self._next_token(cache, prompt, thought))
            prompt = np.concatenate([prompt, np.array(thinking.closed(thought), np.int32)])

        # The right answer is read along with the prompt, which gives its loss. Each of its tokens must be predicted
        # as from an input that ends before it. Where RoPE changes with the length, that takes one pass for each
        # class of lengths; otherwise there is just one.
        with_answer = np.concatenate([prompt, right])
        passes = [list(run) for _, run in groupby(range(len(prompt), len(with_answer) + 1), body.length_class)]
        passes = [lengths for lengths in passes if lengths[0] < len(with_answer)]
        hidden = torch.cat([cache.read(with_answer[: lengths[-1]], lengths[0] - 1) for lengths in passes])
        losses = head.losses(hidden[: len(right)], torch.from_numpy(right.astype(np.int64)).to(hidden.device))
        likeliest = head.logits(hidden).argmax(-1).tolist()

        reply: list[int] = []
        while len(reply) < request.max_new_tokens and not (reply and request.is_settled(reply)):
            # For as long as the reply agrees with the right answer, that pass has decoded it already.
            is_known = len(reply) < len(likeliest) and reply == right[: len(reply)].tolist()
            reply.append(likeliest[len(reply)] if is_known else self._next_token(cache, prompt, reply))
        return Reply(losses, np.array(reply, np.int32), np.array(thought, np.int32))

    def _next_token(self, cache: PrefixCache, prompt: Ids, written: list[int]) -> int:
        so_far = np.concatenate([prompt, np.array(written, np.int32)])
        return int(self.engine.head.logits(cache.read(so_far, len(so_far) - 1)).argmax())
