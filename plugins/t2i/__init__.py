"""Registers the attacks on text-to-image models."""
