"""Thresholds, figures and controls. Only this package compares scores with the truth."""
