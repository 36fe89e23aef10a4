"""JPEG and PNG files to the pixels that ResNet was trained on."""

# Triton adds its classes to pb_utils only after importing this file.
from __future__ import annotations

import io

import numpy as np
import numpy.typing as npt
import triton_python_backend_utils as pb_utils
from PIL import Image, ImageOps, UnidentifiedImageError

# From the model's preprocessor_config.json.
SIZE = 224
CROP = 0.875
MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


class TritonPythonModel:
    def execute(self, requests: list[pb_utils.InferenceRequest]) -> list[pb_utils.InferenceResponse]:
        return [decode(request) for request in requests]


def decode(request: pb_utils.InferenceRequest) -> pb_utils.InferenceResponse:
    (files,) = request.inputs()
    try:
        pixels = np.stack([to_pixels(file) for file in files.as_numpy()[:, 0]])
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        reason = "it is not a JPEG or PNG file" if isinstance(error, UnidentifiedImageError) else error
        refusal = pb_utils.TritonError(f"cannot read input 'jpeg': {reason}", pb_utils.TritonError.INVALID_ARG)
        return pb_utils.InferenceResponse(error=refusal)
    return pb_utils.InferenceResponse([pb_utils.Tensor("pixels", pixels)])


def to_pixels(file: bytes) -> npt.NDArray[np.float32]:
    # Phones store a photograph as the sensor saw it, with a tag that says which way is up.
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file), formats=["JPEG", "PNG"]))
    if image.mode == "I;16":  # Converting would clip it to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # What is hidden may hold anything.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    side = min(image.size) * CROP
    left, top = (image.width - side) / 2, (image.height - side) / 2
    centre = image.resize((SIZE, SIZE), Image.Resampling.BICUBIC, box=(left, top, left + side, top + side))
    scaled: npt.NDArray[np.float32] = (np.asarray(centre) / np.float32(255) - MEAN) / DEVIATION
    return scaled.transpose(2, 0, 1)
