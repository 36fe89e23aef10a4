"""The models that are measured. Each takes `x` and gives FP32 `y`, on one CPU instance with one runtime thread."""

import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from benchmarks.servers import TRITON
from benchmarks.wire import Tensors
from despina.testing import write_model

MLP = (64, 1024, 1024, 1024, 8)
ONE_INSTANCE = "instance_group [{ kind: KIND_CPU count: 1 }]\n"
Sample = tuple[Tensors, Tensors]
"""Inputs, and the right answer to them."""

# Words that come with Python, and a few that are not ASCII.
_VOCABULARY = [*sorted(name for name in sys.stdlib_module_names if name[0] != "_"), "Zürich", "São Paulo", "東京"]
_OPSETS = {"": 17, "ai.onnx.ml": 3}
_MODELS = Path(__file__).parent / "models"


def tensor(side: str, name: str, dims: Sequence[int], datatype: str = "FP32") -> str:
    return f'{side} [{{ name: "{name}" data_type: TYPE_{datatype} dims: {list(dims)} }}]\n'


def parameters(values: Mapping[str, object]) -> str:
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}\n' for key, text in values.items()
    )


def session(model: bytes | Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def write_onnx(repository: Path, name: str, server: str, model: bytes | Path, config: str) -> None:
    """The two servers' configs differ only in `backend`."""
    files = {"1/model.onnx": model}
    if server == TRITON:
        files["1/model.py"] = _MODELS / "onnx_batch.py"
    backend = "python" if server == TRITON else "onnxruntime"
    config = f'backend: "{backend}"\n{config}{ONE_INSTANCE}{parameters({"intra_op_thread_count": 1})}'
    write_model(repository, name, config, files)


@dataclass(frozen=True)
class Workload:
    name: str
    input_dims: Sequence[int]
    output_dims: Sequence[int]
    input_datatype: ClassVar[str] = "FP32"

    def inputs(self, rows: int = 1) -> Tensors:
        return {"x": np.random.default_rng(0).standard_normal((rows, *self.input_dims), np.float32)}

    def draw(self, random: np.random.Generator) -> NDArray[Any]:
        """The `x` of one request."""
        return random.standard_normal((1, *self.input_dims), np.float32)

    @functools.cached_property
    def samples(self) -> list[Sample]:
        """1,024 of them, or as many as fill 8 MB."""
        random = np.random.default_rng(0)
        count = min(1024, (8 << 20) // self.draw(random).nbytes)
        inputs = [{"x": self.draw(random)} for _ in range(count)]
        return [(each, self.answer(each)) for each in inputs]

    def signature(self, max_batch_size: int = 64) -> str:
        tensors = tensor("input", "x", self.input_dims, self.input_datatype) + tensor("output", "y", self.output_dims)
        return f"max_batch_size: {max_batch_size}\n{tensors}"

    def answer(self, inputs: Tensors) -> Tensors:
        """The right answer, computed without a server."""
        raise NotImplementedError

    def write(self, repository: Path, server: str) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Onnx(Workload):
    model: bytes

    @functools.cached_property
    def _session(self) -> Any:
        return session(self.model)

    def answer(self, inputs: Tensors) -> Tensors:
        return {"y": self._session.run(["y"], inputs)[0]}

    def write(self, repository: Path, server: str, batching: str = "") -> None:
        write_onnx(repository, self.name, server, self.model, f"{self.signature()}dynamic_batching {{ {batching} }}\n")


class VariedRows(Onnx):
    def draw(self, random: np.random.Generator) -> NDArray[Any]:
        return random.standard_normal((random.integers(1, 5), *self.input_dims), np.float32)


class VariedColumns(Onnx):
    def draw(self, random: np.random.Generator) -> NDArray[Any]:
        return random.standard_normal((1, random.integers(1, 33)), np.float32)


class Words(Onnx):
    input_datatype = "STRING"

    def draw(self, random: np.random.Generator) -> NDArray[Any]:
        return random.choice(np.array(_VOCABULARY, object), (1, *self.input_dims))


class Echo(Workload):
    def answer(self, inputs: Tensors) -> Tensors:
        return {"y": inputs["x"]}

    def write(self, repository: Path, server: str) -> None:
        config = f'backend: "python"\n{self.signature()}{ONE_INSTANCE}'
        write_model(repository, self.name, config, {"1/model.py": _MODELS / "echo.py"})


class EchoChain(Echo):
    def write(self, repository: Path, server: str) -> None:
        steps = []
        for source, target in itertools.pairwise(("x", "a", "b", "y")):
            Echo(f"make_{target}", self.input_dims, self.output_dims).write(repository, server)
            maps = f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }}'
            steps.append(f'step {{ model_name: "make_{target}" model_version: -1 {maps} }}\n')
        config = f'platform: "ensemble"\n{self.signature()}ensemble_scheduling {{\n{"".join(steps)}}}\n'
        write_model(repository, self.name, config, {})


def layers(widths: Sequence[int]) -> list[tuple[NDArray[np.float32], NDArray[np.float32]]]:
    """Weights as [outputs, inputs], and biases. They are scaled so that values stay near 1 through every layer."""
    random = np.random.default_rng(0)
    return [
        (random.normal(0, (2 / m) ** 0.5, (n, m)).astype(np.float32), random.normal(0, 0.1, n).astype(np.float32))
        for m, n in itertools.pairwise(widths)
    ]


def dense(name: str, widths: Sequence[int]) -> Onnx:
    """Gemm layers with a ReLU between each two."""
    nodes, weights, source = [], [], "x"
    for n, (weight, bias) in enumerate(layers(widths)):
        if n:
            nodes.append(helper.make_node("Relu", [source], [source := f"relu{n}"]))
        target = "y" if n == len(widths) - 2 else f"gemm{n}"
        nodes.append(helper.make_node("Gemm", [source, f"w{n}", f"b{n}"], [source := target], transB=1))
        weights += [numpy_helper.from_array(weight, f"w{n}"), numpy_helper.from_array(bias, f"b{n}")]
    return _onnx(name, widths[:1], widths[-1:], nodes, weights)


def _onnx(
    name: str,
    x: Sequence[int],
    y: Sequence[int],
    nodes: list[NodeProto],
    weights: Sequence[TensorProto] = (),
    kind: type[Onnx] = Onnx,
) -> Onnx:
    x_shape, y_shape = (["rows", *("columns" if size < 0 else size for size in dims)] for dims in (x, y))
    x_type = TensorProto.STRING if kind is Words else TensorProto.FLOAT
    inputs = [helper.make_tensor_value_info("x", x_type, x_shape)]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, y_shape)]
    graph = helper.make_graph(nodes, name, inputs, outputs, weights)
    opsets = [helper.make_opsetid(domain, _OPSETS[domain]) for domain in {node.domain for node in nodes}]
    return kind(name, x, y, helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def _look_up_words() -> NodeProto:
    numbers = [float(number) for number in range(len(_VOCABULARY))]
    table: dict[str, Any] = {"keys_strings": _VOCABULARY, "values_floats": numbers}
    return helper.make_node("LabelEncoder", ["x"], ["y"], domain="ai.onnx.ml", **table)


tiny = dense("tiny", (16, 16))
mlp = dense("mlp", MLP)
image = _onnx("image", (3, 224, 224), (3, 1, 1), [helper.make_node("GlobalAveragePool", ["x"], ["y"])])
rows = VariedRows("rows", tiny.input_dims, tiny.output_dims, tiny.model)
shapes = _onnx("shapes", (-1,), (-1,), [helper.make_node("Tanh", ["x"], ["y"])], kind=VariedColumns)
words = _onnx("words", (4,), (4,), [_look_up_words()], kind=Words)
echo = Echo("echo", (16,), (16,))
ensemble = EchoChain("ensemble", (16,), (16,))
