"""The commands of `python -m tapegraph`."""
