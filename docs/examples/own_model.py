"""A home-made recurrent model, with random weights unless given a file of them.

evalkit score --model docs/examples/own_model.py:build --model-arg width=64 --tokenizer gpt2 --ctx full
"""

import torch
from torch import nn


class Recurrent(nn.Module):
    def __init__(self, vocabulary, width):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.memory = nn.GRU(width, width, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, ids):
        """Required: [batch, length] token ids to [batch, length, vocabulary] logits."""
        return self.forward_with_state(ids, None)[0]

    def forward_with_state(self, ids, state):
        """For `--ctx full`: the logits, and the state for the next piece. A document starts with None."""
        hidden, state = self.memory(self.embedding(ids), state)
        return self.head(hidden), state

    def get_output_embeddings(self):
        """Optional: lets evalkit apply the head in tiles, to scored positions only."""
        return self.head


def build(vocabulary=50257, width=64, weights=None):
    torch.manual_seed(0)
    model = Recurrent(vocabulary, width)
    if weights:
        model.load_state_dict(torch.load(weights))
    return model
