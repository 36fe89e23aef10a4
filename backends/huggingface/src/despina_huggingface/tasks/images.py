"""Image classification, as the pipeline of Transformers gives it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch

from despina.backend import InvalidArgument, open_image, to_8_bits
from despina_huggingface import activations, pytorch
from despina_huggingface.batching import Item
from despina_huggingface.library import loading_arguments, transformers
from despina_huggingface.options import Options
from despina_huggingface.tasks.base import Task, Tensors, Work, count_rows, read_parameters

_MAX_PIXELS = 1 << 26
_MAX_ASPECT = 200
"""A processor scales the shorter side up, so a thin image would become a huge one."""


class ImageClassification(Task):
    reads_text = False

    def __init__(self, options: Options) -> None:
        self._model = pytorch.load_model(options)
        pytorch.lower_precision(self._model, options)
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        self._processor = AutoImageProcessor.from_pretrained(options.folder, **loading_arguments(options))
        config = self._model.config
        self._activation = activations.of_classifier({"problem_type": config.problem_type}, config.num_labels)

    def split(self, inputs: Tensors, parameters: Mapping[str, Any]) -> Work:
        read_parameters(parameters)
        items = [Item(1, data, row) for row, data in enumerate(inputs["image"].flat)]
        return Work(count_rows(inputs), items, lambda: {"scores": np.array([item.result for item in items])})

    def run(self, items: Sequence[Item]) -> list[Any]:
        # One image at a time is held at its full size.
        prepared = [self._processor(images=_decode(item.data), return_tensors="pt") for item in items]
        if len({each["pixel_values"].shape for each in prepared}) > 1:
            return [self._scores([each])[0] for each in prepared]
        return self._scores(prepared)

    def _scores(self, prepared: list[Any]) -> list[Any]:
        batch = transformers.BatchFeature({name: torch.cat([each[name] for each in prepared]) for name in prepared[0]})
        with torch.inference_mode():
            logits = self._model(**batch.to(self._model.device, dtype=self._model.dtype)).logits
        return list(self._activation(pytorch.to_numpy(logits)))


def _decode(data: bytes) -> PIL.Image.Image:
    try:
        image = open_image(data)
        width, height = image.size
        if width * height <= _MAX_PIXELS and max(image.size) <= _MAX_ASPECT * min(image.size):
            return to_8_bits(PIL.ImageOps.exif_transpose(image)).convert("RGB")
    except PIL.UnidentifiedImageError:
        raise InvalidArgument("input 'image' is not a PNG, JPEG, WebP, BMP, GIF or TIFF file") from None
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise InvalidArgument(f"input 'image' cannot be read: {error}") from None
    limits = f"{_MAX_PIXELS:,} pixels, with one side at most {_MAX_ASPECT} times the other"
    raise InvalidArgument(f"input 'image' is {width} by {height}, and the limit is {limits}")
