"""The Python API. Each function reads from top to bottom."""
