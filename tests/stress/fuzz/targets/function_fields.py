"""The fields of a typed function: each is refused by its name, or arrives as the type that its hint names."""

import io
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

import despina
from despina.backend import as_tensor
from despina_function.decorator import options_of
from despina_function.signature import Signature


@dataclass
class Item:
    name: str
    weights: NDArray[np.int16]
    parts: "list[Item] | None" = None


@despina.model
def function(text: str = "", mode: Literal["a", "b"] = "a", item: Item = None, picture: Image.Image = None): ...


SIGNATURE = Signature(function, options_of(function), {"max_batch_size": 0})
TYPES = {"text": str, "mode": str, "item": Item, "picture": Image.Image}


def seeds():
    picture = io.BytesIO()
    Image.new("RGB", (2, 2)).save(picture, "BMP")
    yield from ("\0héllo".encode(), b"\1b", b"\3" + picture.getvalue())
    yield b'\2{"name": "a", "weights": [1, 2], "parts": [{"name": "b", "weights": []}]}'


def check(data):
    name = list(TYPES)[data[0] % len(TYPES) if data else 0]
    try:
        (value,) = SIGNATURE.read({name: as_tensor([data[1:]])}, 1)[name]
    except despina.InvalidArgument as error:
        assert error.message.startswith(f"invalid field '{name}")
        return "refused"
    assert isinstance(value, TYPES[name])
    if isinstance(value, str):
        assert value.encode() == data[1:]
    return "accepted"
