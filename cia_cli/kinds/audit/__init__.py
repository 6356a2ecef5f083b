"""Runs the attacks of an audit, and turns their scores into each adversary's figures."""
