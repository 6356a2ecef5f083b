"""Attacks by a participant, which follow the stream of rounds as it passes."""
