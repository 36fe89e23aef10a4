"""Clients' image files, as every backend and route reads them."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, UnidentifiedImageError

from despina.backend import open_image, to_8_bits


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", "<u2"), ("TIFF", ">u2")])
def test_16_bits_of_grey_are_scaled(kind, dtype):
    image = open_image(saved(Image.fromarray(np.array([[0, 0x4080, 0xFFFF]], dtype)), kind))
    assert np.asarray(to_8_bits(image).convert("L")).tolist() == [[0, 64, 255]]


@pytest.mark.parametrize(("mode", "words"), [("F", "floats"), ("I", "signed or 32-bit integers")])
def test_pixels_of_no_known_range_are_refused(mode, words):
    with pytest.raises(ValueError, match=f"its pixels are {words}"):
        to_8_bits(open_image(saved(Image.new(mode, (1, 1)), "TIFF")))


def test_other_formats_are_refused():
    with pytest.raises(UnidentifiedImageError):
        open_image(saved(Image.new("RGB", (1, 1)), "EPS"))


def test_a_damaged_tiff_is_refused_and_not_logged(caplog):
    def samples_per_pixel(count):
        return struct.pack("<HHIH", 277, 3, 1, count)

    damaged = saved(Image.new("RGB", (1, 1)), "TIFF").replace(samples_per_pixel(3), samples_per_pixel(300))
    with pytest.raises(UnidentifiedImageError):
        open_image(damaged)
    assert caplog.records == []
