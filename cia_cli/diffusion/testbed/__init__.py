"""A small Stable Diffusion pipeline whose members are known."""
