"""A request's tensors and options against the installed vLLM. No engine starts."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from vllm import SamplingParams

from despina.backend import InvalidArgument
from despina_vllm import inputs, sampling


@pytest.mark.parametrize(
    ("image", "saved", "expected"),
    [
        (Image.new("RGBA", (2, 2), (0, 0, 0, 0)), {}, (255, 255, 255)),
        (Image.new("LA", (2, 2), (0, 0)), {}, (255, 255, 255)),
        (Image.new("P", (2, 2), 0), {"transparency": 0}, (255, 255, 255)),
        (Image.new("RGBA", (2, 2), (9, 8, 7, 255)), {}, (9, 8, 7)),
        (Image.new("L", (2, 2), 9), {}, (9, 9, 9)),
        (Image.new("I;16", (2, 2), 0x4080), {}, (64, 64, 64)),
    ],
)
def test_an_image_becomes_rgb_on_white(image, saved, expected):
    file = io.BytesIO()
    image.save(file, "PNG", **saved)
    (read,) = inputs.images(SimpleNamespace(inputs={"image": np.array([base64.b64encode(file.getvalue())], object)}))
    assert read.getpixel((0, 0)) == expected


def test_an_image_is_not_left_out_of_an_embedding_in_silence():
    tensors = {"embedding_request": np.array([b'{"input": "a"}'], object), "image": np.array([b"AAAA"], object)}
    with pytest.raises(InvalidArgument, match="cannot come with an 'image'"):
        inputs.embedding_request(SimpleNamespace(inputs=tensors))


@pytest.mark.parametrize(
    "given", [{"best_of": 4}, {"best_of": "3", "n": 2}, {"use_beam_search": "true"}, {"length_penalty": 2}]
)
def test_a_search_that_vllm_no_longer_does_is_refused(given):
    with pytest.raises(InvalidArgument, match=f"'{next(iter(given))}' is .* no longer searches"):
        sampling.read_sampling(given, False, print)


def test_the_old_defaults_of_those_options_are_accepted():
    given = {"n": "2", "best_of": 2, "use_beam_search": "false", "length_penalty": 1, "early_stopping": None}
    assert sampling.read_sampling(given, False, print).params.n == 2


def test_every_kind_of_constraint_is_one_of_vllms():
    constraint = sampling.read_sampling({"guided_choice": ["a"]}, False, print).params.structured_outputs
    assert constraint.choice == ["a"]


def test_every_sampling_option_is_one_of_vllms():
    assert sampling.OPTIONS.keys() - set(SamplingParams.__struct_fields__) == {"lora_name", *sampling._TOKENIZATION}
