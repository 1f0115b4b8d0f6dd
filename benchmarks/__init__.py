"""Measurements of speed, memory and robustness. Run each as `python -m benchmarks.NAME`."""
