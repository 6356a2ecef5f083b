"""Text-to-image models as targets: loading, generation, inversion and embedders."""

DEFAULT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"
