"""Attention and matrix products on plain tensors. Private torch operators stay in `operators`."""
