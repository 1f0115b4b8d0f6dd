"""Baselines to compare with, and concept models. Scoring never imports this."""

from evalkit.training.baseline import train
from evalkit.training.callback import ScoreCallback
from evalkit.training.concept_models.measure import concepts

__all__ = ["ScoreCallback", "concepts", "train"]
