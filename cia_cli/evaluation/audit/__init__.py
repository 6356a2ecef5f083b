"""Every attack on a run, and one verdict."""
