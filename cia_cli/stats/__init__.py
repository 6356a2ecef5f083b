"""Thresholds, intervals and tests: arrays in, figures out."""
