"""Names to a config, a tokenizer and weights."""
