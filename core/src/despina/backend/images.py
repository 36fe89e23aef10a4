"""Reads clients' image files with Pillow. Whichever package calls these depends on Pillow itself."""

import io
import logging
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF")
"""Pillow has many more, and gives some of them to other programs."""


def open_image(data: bytes) -> "Image":
    """Read only the header, so that the caller can check the size first. Raises as `PIL.Image.open` does."""
    import PIL.Image

    # It logs a damaged file as an error besides raising, so any client could fill the log.
    if not (tiff_log := logging.getLogger("PIL.TiffImagePlugin")).level:
        tiff_log.setLevel(logging.CRITICAL)
    return PIL.Image.open(io.BytesIO(data), formats=IMAGE_FORMATS)


def to_8_bits(image: "Image") -> "Image":
    """Call it before `convert`, which would cut off all above 255, and leave a white picture. Raises `ValueError`."""
    import PIL.Image

    if image.mode.startswith("I;16"):
        return PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        kind = "floats" if image.mode == "F" else "signed or 32-bit integers"
        raise ValueError(f"its pixels are {kind}, which do not say what white is; save it with 8 or 16 bits a channel")
    return image
