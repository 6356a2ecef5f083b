"""Profiles, specs, manifests and JSON documents. Nothing here imports torch."""
