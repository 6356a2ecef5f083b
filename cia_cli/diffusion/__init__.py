"""Text-to-image models as targets: loading, generation, inversion and embedders."""
