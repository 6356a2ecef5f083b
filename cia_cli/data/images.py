"""Turns a picture into the pixels that a viewer shows."""

import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from cia_cli.base.errors import InputError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")
MOST_PIXELS = 80_000_000
_REPLACE_IT = "Replace it with a sound copy in one of JPEG, PNG, WebP and TIFF, or leave it out."
_UPRIGHT: dict[object, Image.Transpose] = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def upright(image: Image.Image) -> Image.Image:
    # Loading turns a TIFF upright, and drops its tag.
    image.load()
    # `exif_transpose` also writes the other tags out again, and crashes on a mistyped one.
    turn = _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation))
    return image if turn is None else image.transpose(turn)


def as_shown(image: Image.Image, turned: bool = True) -> Image.Image:
    """8-bit RGB, turned upright, with transparency over white.

    `convert("RGB")` alone ignores the rotation, shows colour hidden under alpha and clips
    16-bit grey to white.
    """
    image = upright(image) if turned else image
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def read_image(path: Path, turned: bool = True) -> Image.Image:
    """The picture in a file as a viewer shows it, or an error that names the file.

    Not `turned`, it ignores the rotation that its EXIF tag asks for.
    """
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise ValueError("its samples are signed or 32 bits wide, so white is undefined")
            return as_shown(image, turned)
    except FileNotFoundError as error:
        raise InputError(f"There is no image {path}.", "Check the path.") from error
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} is too large: the limit is {MOST_PIXELS // 10**6} million pixels.",
            "Scale it down.",
        ) from error
    except UnidentifiedImageError as error:
        problem = "not a whole JPEG, PNG, WebP or TIFF image" if path.stat().st_size else "empty"
        raise InputError(f"{path} is {problem}.", _REPLACE_IT) from error
    except (OSError, ValueError, SyntaxError, TypeError) as error:
        raise InputError(f"Cannot read the image {path}: {error}.", _REPLACE_IT) from error
