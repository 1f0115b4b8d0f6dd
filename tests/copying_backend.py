"""A whole back end, without torch: it expects what last followed the same two tokens."""

import numpy as np

from evalkit.backends.interface import Backend, Capability
from evalkit.backends.requests import Reply, Scores
from evalkit.models.tokens import Tokenizer
from evalkit.records.schema import ModelInfo


class Copying(Backend):
    capabilities = frozenset({Capability.SCORE, Capability.GENERATE})
    info = ModelInfo(name="copying", source="copying", fingerprint="0" * 16, architecture="Copying", parameters=1)

    def __init__(self, tokenizer):
        self.tokenizer, self.size = Tokenizer(tokenizer), len(tokenizer)

    def guess(self, tokens):
        places = [at for at in range(2, len(tokens)) if tokens[at - 2 : at] == tokens[-2:]]
        return tokens[places[-1]] if places else 0

    def losses(self, tokens, targets):
        """Half of the probability goes to the guess, and the other half to all tokens alike."""
        is_guessed = [self.guess(tokens + targets[:at]) == target for at, target in enumerate(targets)]
        return -np.log(0.5 * np.array(is_guessed) + 0.5 / self.size).astype(np.float32)

    def score(self, requests):
        return [Scores(self.losses(r.tokens[: r.first + 1].tolist(), r.targets.tolist())) for r in requests]

    def generate(self, requests):
        replies = []
        for request, scores in zip(requests, self.score(requests), strict=True):
            ids = []
            while len(ids) < request.max_new_tokens and not (ids and request.is_settled(ids)):
                ids.append(self.guess(request.tokens.tolist() + ids))
            replies.append(Reply(scores.losses, np.array(ids, np.int32), thought=np.empty(0, np.int32)))
        return replies
