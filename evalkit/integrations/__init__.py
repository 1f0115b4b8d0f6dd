"""evalkit inside other tools."""
