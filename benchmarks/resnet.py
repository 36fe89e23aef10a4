"""ResNet-50 as a Triton user would configure it, and real photographs for it."""

import functools

import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

from benchmarks import workloads
from benchmarks.workloads import Sample, tensor
from examples import weights

SIDE = 224
SIGNATURE = tensor("input", "pixels", [3, SIDE, SIDE]) + tensor("output", "probabilities", [1000])
SIGNATURE += "max_batch_size: 8\n"
PICTURES = 16
_IMAGENET_MEAN, _IMAGENET_DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)


@functools.cache
def pictures() -> list[Sample]:
    """Crops of mixed size from scikit-learn's two photographs, scaled and normalised as a client would."""
    random, photographs = np.random.default_rng(0), load_sample_images().images
    session = workloads.session(weights.resnet_onnx())
    samples: list[Sample] = []
    for number in range(PICTURES):
        photograph = Image.fromarray(photographs[number % len(photographs)])
        side = int(random.integers(150, photograph.height))
        left, top = (int(random.integers(whole - side)) for whole in photograph.size)
        crop = np.asarray(photograph.resize((SIDE, SIDE), box=(left, top, left + side, top + side)), np.float32)
        pixels = (crop / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        inputs = {"pixels": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}
        samples.append((inputs, {"probabilities": session.run(["probabilities"], inputs)[0]}))
    return samples
