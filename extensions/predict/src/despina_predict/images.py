"""An image as the tensor that a vision model takes."""

import io
import warnings

import numpy as np

from despina.backend import Array
from despina.plugins.errors import InvalidArgument
from despina_tools.client.model import Slot
from despina_tools.inputs.values import Reading, dims_of, typed
from despina_tools.terminal import note

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")

# What is subtracted from values of 0 to 255, and what they are then divided by.
SCALES = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0..1": ((0.0,), (255.0,)),
    "-1..1": ((127.5,), (127.5,)),
    "0..255": ((0.0,), (1.0,)),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


def read_image(data: bytes, slot: Slot, reading: Reading) -> Array:
    """One row, with its batch dimension."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    dims = dims_of(slot, reading)
    leading, plane = (dims[:1], dims[1:]) if len(dims) == 4 else ((), dims)
    first = len(plane) == 3 and plane[0] in _MODES
    if len(plane) == 2:
        channels, height, width = 1, *plane
    elif first or (len(plane) == 3 and plane[2] in _MODES):
        channels, height, width = plane if first else (plane[2], *plane[:2])
    else:
        raise InvalidArgument(
            f"input {slot} does not show where an image's channels go; give its sizes, as --shape {slot.name}:3,224,224"
        )
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        if image.mode.startswith("I;16"):
            # Converting would clip the values where it should scale them.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert(_MODES[channels])
    except UnidentifiedImageError:
        raise InvalidArgument("it is not an image in a known format") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InvalidArgument(f"the image cannot be read: {error}") from None
    size = (image.width if width == -1 else width, image.height if height == -1 else height)
    pixels = np.asarray(ImageOps.fit(image, size, Image.Resampling.BILINEAR), np.float64).reshape(*size[::-1], channels)
    float_scale = "imagenet" if channels == 3 else "0..1"
    scale = reading.pixels or ("0..255" if slot.dtype.kind in "iu" else float_scale)
    if scale == "imagenet" and channels != 3:
        raise InvalidArgument(f"--pixels=imagenet needs three channels, and input {slot} has {channels}")
    if not reading.pixels and scale != "0..255":
        note(f"Pixels are scaled as --pixels={scale}. That must be how the model was trained.")
    pixels = (pixels - SCALES[scale][0]) / SCALES[scale][1]
    if len(plane) == 2:
        pixels = pixels[..., 0]
    elif first:
        pixels = pixels.transpose(2, 0, 1)
    return typed(pixels.reshape((1,) * (slot.batched + len(leading)) + pixels.shape), slot)
