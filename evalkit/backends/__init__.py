"""Back ends run a model. To add one, subclass `interface.Backend`, and say in `choose.py` when it is meant."""
