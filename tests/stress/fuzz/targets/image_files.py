"""Pictures for an image classifier. Each is refused, or decodes to RGB."""

import io

import numpy as np
from PIL import Image
from stress.fuzz.targets.audio_files import mutate  # noqa: F401 - a header's numbers decide the most here too

from despina.backend import IMAGE_FORMATS, InvalidArgument
from despina_huggingface.tasks.images import _decode


def seeds():
    colours = Image.fromarray(np.arange(60, dtype=np.uint8).reshape(4, 5, 3))
    (turned := Image.Exif())[0x0112] = 6
    others = [(colours.convert(mode), kind) for mode in ("P", "LA", "I;16") for kind in ("PNG", "TIFF")]
    for image, kind in [*((colours, kind) for kind in IMAGE_FORMATS), *others]:
        image.save(file := io.BytesIO(), kind, exif=turned)
        yield file.getvalue()


def check(data):
    try:
        image = _decode(data)
    except InvalidArgument as error:
        assert error.message.startswith("input 'image' ")
        return "refused"
    assert image.mode == "RGB" and np.asarray(image).shape == (image.height, image.width, 3)
    return "accepted"
