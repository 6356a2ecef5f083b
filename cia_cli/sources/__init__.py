"""What was handed over, and the case that it opens to."""
