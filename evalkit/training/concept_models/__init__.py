"""Concept models, which predict the next sentence's embedding."""
