"""Measures: each makes requests for a back end, and reduces their results to a record."""
