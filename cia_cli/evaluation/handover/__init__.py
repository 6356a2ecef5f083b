"""Checks that a recording, its records and its model are what they are said to be."""
