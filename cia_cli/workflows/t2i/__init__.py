"""The text-to-image commands."""
