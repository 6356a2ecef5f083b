"""Audit what trained models give away about their training data."""

__version__ = "0.1.0"
