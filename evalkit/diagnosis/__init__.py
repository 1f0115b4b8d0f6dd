"""`evalkit show`: where a model goes wrong, from a record and the text behind it."""
