"""Models whose behaviour is known exactly."""

import numpy as np
import torch

from tests.tiny import VOCABULARY


class Copier(torch.nn.Module):
    """Predicts what followed the longest earlier match of its last tokens, among the last `sees`."""

    def __init__(self, sees=10**9):
        super().__init__()
        self.sees = sees

    def forward(self, ids):
        logits = torch.zeros(*ids.shape, VOCABULARY)
        for row, tokens in enumerate(ids.numpy()):
            matched = np.zeros(len(tokens) + 1, int)  # How many tokens before each place equal the latest ones.
            for at, token in enumerate(tokens):
                start = max(0, at - self.sees)
                matched[start + 1 : at + 1] = np.where(tokens[start:at] == token, matched[start:at] + 1, 0)
                matched[: start + 1] = 0
                if matched.max() >= 2:
                    logits[row, at, tokens[matched.argmax()]] = 12
        return logits
