"""Runs attack plugins on a view and hands their scores to evaluation."""
