"""Scripts that reproduce the figures in the docs."""
