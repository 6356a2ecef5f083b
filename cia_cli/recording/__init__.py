"""Runs from training that `cia` did not do."""
