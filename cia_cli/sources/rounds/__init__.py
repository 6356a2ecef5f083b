"""Reads the rounds of a recording, and corrects or names what is wrong with them."""
