"""Measures: each makes jobs for the runner, and reduces their results to a record."""
