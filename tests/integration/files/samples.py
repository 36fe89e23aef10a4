"""A model for each backend and each way of keeping weights, and the states in which people's folders arrive.

Every model adds an amount to its input, and only its weights hold that amount.
"""

import hashlib
import io
import itertools
import os
import pickle
import shutil
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import pandas as pd
import torch
import xgboost
from sklearn.linear_model import LinearRegression
from support import openvino_models, torch_models
from support.control import PYTHON, TENSORS, adder
from support.encoders import table_encoder
from support.loader import parameters

from despina.testing import write_model

SCRIPT = """# Écrit à la main.
import pathlib
import numpy as np
import triton_python_backend_utils as pb
from helper import add

class TritonPythonModel:
    def initialize(self, args):
        self.amount = np.load(pathlib.Path(__file__).with_name("amount.npy"))

    def execute(self, requests):
        sums = [add(request.inputs()[0].as_numpy(), self.amount) for request in requests]
        return [pb.InferenceResponse([pb.Tensor("y", each)]) for each in sums]
"""
MODULE = """# Écrit à la main.
import torch
from helper import add

class Adder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("amount", torch.zeros(1))

    def forward(self, x):
        return add(x, self.amount)
"""
HELPER = "def add(a, b):\n    return a + b\n"


class Sample(NamedTuple):
    config: str
    files: dict
    weights: str


class Adder(torch.nn.Module):
    def __init__(self, amount):
        super().__init__()
        self.register_buffer("amount", torch.tensor([float(amount)]))

    def forward(self, x):
        return x + self.amount


def _saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def _external(amount):
    with tempfile.TemporaryDirectory() as folder:
        options = {"save_as_external_data": True, "location": "poids données.bin", "size_threshold": 0}
        onnx.save(onnx.load_from_string(adder(amount)), f"{folder}/model.onnx", **options)
        return {f"1/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}


def _forest(amount):
    rows = xgboost.DMatrix(np.float32([[0], [1]]), [amount, amount], nthread=1)
    return bytes(xgboost.train({"base_score": amount, "nthread": 1}, rows, 1).save_raw("json"))


def _pipeline(amount):
    return pickle.dumps(LinearRegression().fit(pd.DataFrame({"x": [-1.0, 1.0]}), [amount, amount]))


def samples(amount):
    x = openvino_models.parameter("x", [-1, 1])
    network = openvino_models.network([x], y=openvino_models.ops.add(x, np.float32([amount])))
    script = {"1/model.py": SCRIPT, "1/helper.py": HELPER}
    script["1/amount.npy"] = _saved(lambda file: np.save(file, np.float32([amount])))
    module = {"1/model.py": MODULE, "1/helper.py": HELPER}
    module["1/model.pt"] = _saved(lambda file: torch.save(Adder(amount).state_dict(), file))
    eager = parameters(TORCH_COMPILE_OPTIONAL_PARAMETERS='{"disable": true}')
    pytorch = f'backend: "pytorch" {TENSORS}'
    return {
        "onnx": Sample(TENSORS, {"1/model.onnx": adder(amount)}, "1/model.onnx"),
        "external": Sample(TENSORS, _external(amount), "1/poids données.bin"),
        "openvino": Sample(TENSORS, openvino_models.ir(network), "1/model.bin"),
        "torchscript": Sample(pytorch, torch_models.scripted(Adder(amount)), "1/model.pt"),
        "module": Sample(f'{pytorch} default_model_filename: "model.py" {eager}', module, "1/model.pt"),
        "forest": Sample("max_batch_size: 4\n", {"1/xgboost.json": _forest(amount)}, "1/xgboost.json"),
        "pipeline": Sample("max_batch_size: 4\n", {"1/model.pkl": _pipeline(amount)}, "1/model.pkl"),
        "encoder": Sample("max_batch_size: 4\n", table_encoder(["?"], [[amount]]), "1/onnx/model.onnx"),
        "script": Sample(PYTHON, script, "1/amount.npy"),
    }


def pointer(content):
    """As Git LFS writes it."""
    digest = hashlib.sha256(content).hexdigest()
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(content)}\n"


def litter(folder):
    """What Finder, Jupyter, Python and Explorer leave in every folder."""
    for each in [folder, *filter(Path.is_dir, folder.rglob("*"))]:
        names = [f"._{path.name}" for path in each.iterdir()]
        names += [".DS_Store", "Thumbs.db", ".ipynb_checkpoints/config-checkpoint.pbtxt", "__MACOSX/1/._model.onnx"]
        write_model(each, ".", None, dict.fromkeys([*names, "__pycache__/helper.cpython-311.pyc"], b"\0\5\x16\7"))


_generations = itertools.count()


def project(volume, content):
    """Move the folder `content` into `volume` as the kubelet updates a ConfigMap, with one atomic rename."""
    volume.mkdir(parents=True, exist_ok=True)
    data, old = volume / "..data", list(volume.glob("..20*"))
    new = content.rename(volume / f"..2025_01_01_00_00_00.{next(_generations)}")
    (volume / "..data_tmp").symlink_to(new.name)
    os.replace(volume / "..data_tmp", data)
    for path in new.iterdir():
        if not (volume / path.name).is_symlink():
            (volume / path.name).symlink_to(f"..data/{path.name}")
    for folder in old:
        shutil.rmtree(folder)


def link_to_blobs(folder, store):
    """Each file becomes a link to one that is named by its digest, as in Hugging Face's cache, DVC and git-annex."""
    store.mkdir(exist_ok=True)
    for path in list(filter(Path.is_file, folder.rglob("*"))):
        path.symlink_to(
            os.path.relpath(path.replace(store / hashlib.sha256(path.read_bytes()).hexdigest()), path.parent)
        )
