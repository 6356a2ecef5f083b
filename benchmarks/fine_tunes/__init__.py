"""Audits of released fine-tunes against their public bases."""
