"""The kinds of attack. Importing one registers it."""

from cia_cli.kinds import embedding, membership, property, reconstruction, source

__all__ = ["embedding", "membership", "property", "reconstruction", "source"]
