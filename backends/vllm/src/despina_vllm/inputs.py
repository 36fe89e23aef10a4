"""Reads a request's tensors."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from PIL import Image, ImageOps, UnidentifiedImageError
from vllm.multimodal.image import convert_image_mode
from vllm.pooling_params import PoolingParams

from despina.backend import IMAGE_FORMATS, InvalidArgument, Request, open_image, to_8_bits
from despina_vllm.sampling import Int, parse_json
from despina_vllm.signature import SWITCHES

# Some of Pillow's other decoders run external programs.
_MAX_PIXELS = 64_000_000


class _Pooling(msgspec.Struct, forbid_unknown_fields=True):
    # Triton's own OpenAI frontend wraps it in a list.
    dimensions: Int | Annotated[list[Int], msgspec.Meta(min_length=1, max_length=1)] | None = None
    use_activation: bool | None = None
    normalize: bool | None = None


class _EmbeddingRequest(msgspec.Struct, forbid_unknown_fields=True):
    input: str | list[Int]
    pooling_params: _Pooling | None = None


def text(request: Request, name: str) -> str:
    try:
        return bytes(_only(request, name)).decode()
    except UnicodeDecodeError as error:
        raise InvalidArgument(f"input '{name}' is not UTF-8: {error}") from None


def switch(request: Request, name: str, default: bool = False) -> bool:
    if name in request.inputs:
        return bool(_only(request, name))
    value = request.parameters.get(name, default)
    if not isinstance(value, bool):
        raise InvalidArgument(f"parameter '{name}' is {value!r:.80} but must be true or false")
    return value


def sampling_options(request: Request) -> Mapping[str, Any]:
    if "sampling_parameters" in request.inputs and (written := text(request, "sampling_parameters")):
        options = parse_json(written, "input 'sampling_parameters'")
        if not isinstance(options, dict):
            raise InvalidArgument("input 'sampling_parameters' must hold a JSON object")
        return options
    parameters = request.parameters.items()
    return {key: value for key, value in parameters if key not in SWITCHES and not key.startswith("triton_")}


def embedding_request(request: Request) -> tuple[dict[str, Any], PoolingParams]:
    if has_images(request):
        raise InvalidArgument("an 'embedding_request' embeds only its text, so it cannot come with an 'image'")
    try:
        asked = msgspec.json.decode(text(request, "embedding_request"), type=_EmbeddingRequest)
    except msgspec.MsgspecError as error:
        raise InvalidArgument(f"input 'embedding_request' is not valid: {error}") from None
    pooling = asked.pooling_params or _Pooling()
    params = PoolingParams(
        task="embed",
        dimensions=pooling.dimensions[0] if isinstance(pooling.dimensions, list) else pooling.dimensions,
        use_activation=pooling.normalize if pooling.use_activation is None else pooling.use_activation,
    )
    return {"prompt" if isinstance(asked.input, str) else "prompt_token_ids": asked.input}, params


def prompt(request: Request) -> dict[str, Any]:
    """Token ids, if the request has them, take the place of its text."""
    if "prompt_token_ids" not in request.inputs:
        return {"prompt": text(request, "text_input")}
    if text(request, "text_input"):
        raise InvalidArgument("'text_input' must be empty in a request that has 'prompt_token_ids'")
    ids = request.inputs["prompt_token_ids"].ravel().tolist()
    if not ids or min(ids) < 0:
        raise InvalidArgument("input 'prompt_token_ids' must hold at least one id, and none below 0")
    return {"prompt_token_ids": ids}


def has_images(request: Request) -> bool:
    return "image" in request.inputs and request.inputs["image"].size > 0


def images(request: Request) -> list[Image.Image]:
    return [_image(index, item) for index, item in enumerate(request.inputs["image"].flat)]


def _image(index: int, encoded: bytes) -> Image.Image:
    what = f"element {index} of input 'image'"
    try:
        image = open_image(base64.b64decode(b"".join(encoded.split()), validate=True))
        if image.width * image.height > _MAX_PIXELS:
            raise InvalidArgument(f"{what} has {image.width}x{image.height} pixels; the limit is {_MAX_PIXELS:,}")
        upright = to_8_bits(ImageOps.exif_transpose(image))
        # As `vllm serve` does, this puts white behind what is transparent. Pillow alone would show the hidden colours.
        return convert_image_mode(upright, "RGB")
    except UnidentifiedImageError:
        raise InvalidArgument(f"{what} is none of {', '.join(IMAGE_FORMATS)}") from None
    except (ValueError, OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidArgument(f"{what} is not an image in base64: {error}") from None


def _only(request: Request, name: str) -> Any:
    tensor = request.inputs[name]
    if tensor.size != 1:
        raise InvalidArgument(f"input '{name}' has {tensor.size} elements but must have one")
    return tensor.item()
