"""`cia protect`: searches for a training that stays within limits, and confirms it."""
