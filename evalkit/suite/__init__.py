"""Suites: lists of runs, and the leaderboard that they make."""
