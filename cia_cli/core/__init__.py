"""The nouns: records, weights, rounds, truth and tasks."""
