"""Keeping to a budget: estimate what each plan needs, choose the fastest that fits, and meter the real peak."""
