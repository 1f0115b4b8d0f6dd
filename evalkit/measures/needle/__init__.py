"""Needle-in-a-haystack probes."""
