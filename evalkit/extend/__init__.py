"""Self-Extend and RoPE scaling."""
