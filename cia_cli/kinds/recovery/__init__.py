"""Attacks that recover what was not known, by asking a membership attack about each guess."""
