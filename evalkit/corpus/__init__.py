"""Names and paths to documents. No torch."""
