"""Shares independent work among processes. Results come back in order, to one writer."""
