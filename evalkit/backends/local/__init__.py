"""The back end that runs a transformers model in this process, within a memory budget. `docs/design.md` walks it."""
