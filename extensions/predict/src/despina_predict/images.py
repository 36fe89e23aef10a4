"""An image as the tensor that a vision model takes."""

from typing import NamedTuple

import numpy as np

from despina.backend import Array, open_image, to_8_bits
from despina.plugins.errors import InvalidArgument
from despina.plugins.tasks import expect_work
from despina_predict.model import Slot
from despina_predict.values import typed

SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")

# What is subtracted from values of 0 to 255, and what they are then divided by.
SCALES = {
    "imagenet": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "0..1": ((0.0,), (255.0,)),
    "-1..1": ((127.5,), (127.5,)),
    "0..255": ((0.0,), (1.0,)),
}
MAX_PIXELS = 64 << 20
MAX_REQUEST_PIXELS = 1 << 30
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class ImageLayout(NamedTuple):
    channels: int
    height: int
    width: int
    channel_axis: int | None
    """Among an image's own three. A grey image may have only two."""


class PixelBudget:
    """Bounds the work for all the images of one request. A few kilobytes of PNG can take a second to decode."""

    def __init__(self) -> None:
        self._spent = 0

    def spend(self, pixels: int) -> None:
        self._spent += pixels
        if self._spent > MAX_REQUEST_PIXELS:
            raise ValueError(f"the request's images have more than {MAX_REQUEST_PIXELS:,} pixels in all; send fewer")


def layout(dims: tuple[int, ...]) -> ImageLayout | None:
    """Where an image goes in a row of these sizes, if they show that."""
    plane = dims[1:] if len(dims) == 4 else dims
    if len(plane) == 2:
        return ImageLayout(1, plane[0], plane[1], None)
    if len(plane) == 3 and plane[0] in _MODES:
        return ImageLayout(plane[0], plane[1], plane[2], 0)
    if len(plane) == 3 and plane[2] in _MODES:
        return ImageLayout(plane[2], plane[0], plane[1], 2)
    return None


def default_scale(slot: Slot, dims: tuple[int, ...]) -> str:
    if slot.dtype.kind in "iu":
        return "0..255"
    return "imagenet" if (found := layout(dims)) and found.channels == 3 else "0..1"


def read_image(
    data: bytes, slot: Slot, dims: tuple[int, ...], scale: str, limit: int, budget: PixelBudget | None = None
) -> Array:
    """One row, with its batch dimension. `scale` may be empty, and `limit` is the most bytes that the row may have."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    if (found := layout(dims)) is None:
        raise InvalidArgument(f"input {slot} does not show where an image's channels go, so it takes no file")
    channels, height, width, channel_axis = found
    scale = scale or default_scale(slot, dims)
    if scale == "imagenet" and channels != 3:
        raise InvalidArgument(f"pixels=imagenet needs three channels, and input {slot} has {channels}")
    try:
        image = open_image(data)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"it has {image.width} by {image.height} pixels, and the limit is {MAX_PIXELS:,}")
        expect_work(image.width * image.height)
        if budget is not None:
            budget.spend(image.width * image.height)
        image = ImageOps.exif_transpose(image)
        size = (image.width if width == -1 else width, image.height if height == -1 else height)
        if size[0] * size[1] * channels * slot.dtype.itemsize > limit:
            raise ValueError(f"its tensor would exceed the limit of {limit:,} bytes")
        image = ImageOps.fit(to_8_bits(image).convert(_MODES[channels]), size, Image.Resampling.BILINEAR)
    except UnidentifiedImageError:
        raise InvalidArgument("it is not an image in a known format") from None
    except Exception as error:  # Each of Pillow's decoders has errors of its own.
        raise InvalidArgument(f"the image cannot be read: {error}") from None
    pixels = np.asarray(image).reshape(*size[::-1], channels)
    # A channel has 256 values at most, so only those are scaled and checked.
    offsets, divisors = (np.broadcast_to(each, channels) for each in SCALES[scale])
    planes = np.empty((channels, *size[::-1]), slot.dtype)
    for channel, plane in enumerate(pixels.transpose(2, 0, 1)):
        levels = np.zeros(256, slot.dtype)
        low, high = int(plane.min()), int(plane.max()) + 1
        levels[low:high] = typed((np.arange(low, high) - offsets[channel]) / divisors[channel], slot)
        planes[channel] = levels[plane]
    if channel_axis is None:
        planes = planes[0]
    elif channel_axis == 2:
        planes = np.ascontiguousarray(planes.transpose(1, 2, 0))
    return planes.reshape((1,) * (slot.batched + (len(dims) == 4)) + planes.shape)
