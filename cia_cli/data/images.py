"""Turns a decoded picture into the pixels that a viewer shows."""

import numpy as np
from PIL import Image, ImageOps


def as_shown(image: Image.Image) -> Image.Image:
    """8-bit RGB, turned upright, with transparency over white.

    `convert("RGB")` alone ignores the rotation, shows colour hidden under alpha and clips
    16-bit grey to white.
    """
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
