"""Token ids to losses or continuations: precision, the head, the budget, batches and ranks."""
