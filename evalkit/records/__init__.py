"""The record schema, its store and its statistics. No torch."""
