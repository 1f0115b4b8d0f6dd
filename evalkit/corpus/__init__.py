"""Turns what `--data` names, such as a file, a folder or a Hub data set, into documents. Imports no torch."""
