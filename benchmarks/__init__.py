"""Measurements of speed, memory and robustness. Run each as `python -m benchmarks.NAME`."""

import os

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
