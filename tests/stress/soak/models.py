"""The models, and what each must answer. The numbers are whole and small, so FP32 holds every answer exactly."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from onnx import helper
from stress.soak import programs
from support import onnx_models
from support.encoders import table_encoder

from despina.testing import write_model

EDITIONS = 3
"""A reload moves a model on to its next edition, whose answers differ."""

WIDTH = 4
RADIX = 512


@dataclass
class Model:
    name: str
    config: str
    editions: list[dict]
    """The files of each."""
    expect: Callable
    """From the input and the editions of `parts`, in order, to the output."""
    calls: tuple["Model", ...] = ()
    """The models that run once for each of its requests."""
    kind: str = "plain"
    """Or `sequence`, `stream`, `held` (it gets no ordinary traffic) or `inner` (only other models call it)."""
    tensors: tuple[str, str] = ("x", "y")
    wide: bool = False
    """Whether rows may have any width."""
    killable: bool = False
    written: int = field(default=0, init=False)
    loaded: int = field(default=0, init=False)
    """How many new editions have been written, and the last whose load has returned."""

    @property
    def parts(self):
        return (self, *self.calls)

    @property
    def journals(self):
        return "1/model.py" in self.editions[0]

    def write(self, repository):
        folder = repository / self.name
        if not folder.exists():
            write_model(repository, self.name, self.config, {})
        for name, content in self.editions[self.written % len(self.editions)].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / ".new").write_bytes(content.encode() if isinstance(content, str) else content)
            (folder / ".new").replace(folder / name)


def rows_for(serial, rows, width):
    """An input that no other request has."""
    x = np.tile(np.arange(width, dtype=np.float32) % RADIX, (rows, 1))
    x[:, :WIDTH] = [[(serial + row) % RADIX, serial // RADIX % RADIX, serial // RADIX**2, row] for row in range(rows)]
    return x


def _tensors(width=WIDTH):
    tensor = f"data_type: TYPE_FP32 dims: {width}"
    return f'max_batch_size: 8 input {{ name: "x" {tensor} }} output {{ name: "y" {tensor} }}\n'


def _config(backend, rest="dynamic_batching {}", width=WIDTH, instances=1):
    return f'backend: "{backend}" {_tensors(width)} instance_group {{ kind: KIND_CPU count: {instances} }}\n{rest}\n'


def _parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'


def _affine(name, config, scale, files, editions=EDITIONS, **options):
    """y = x * scale + edition"""
    made = [files(scale, edition) for edition in range(editions)]
    return Model(name, config, made, lambda x, edition: x * scale + edition, **options)


def _python(body):
    return lambda scale, edition: {"1/model.py": programs.program(body, scale, edition)}


def python_model(name, body, rest="dynamic_batching {}", **options):
    """One that is neither reloaded nor killed, so that a leak in its worker would build up."""
    return _affine(name, _config("python", rest), 7, _python(body), editions=1, **options)


def stream_model(name, body=programs.STREAM, editions=1, **options):
    config = _config("python", "model_transaction_policy { decoupled: true }", width=-1)
    files = [_python(body)(1, edition) for edition in range(editions)]
    return Model(name, config, files, lambda x, edition: x, kind="stream", wide=True, **options)


def held_model():
    return python_model("held", programs.HELD, kind="held")


def _onnx(scale, edition):
    return {"1/model.onnx": onnx_models.gemm(np.eye(WIDTH) * scale, np.full(WIDTH, edition))}


def _torch(scale, edition):
    import torch
    from support.torch_models import scripted

    layer = torch.nn.Linear(WIDTH, WIDTH)
    layer.load_state_dict({"weight": torch.eye(WIDTH) * scale, "bias": torch.full((WIDTH,), float(edition))})
    return scripted(layer)


def _openvino(scale, edition):
    from support.openvino_models import ir, network, ops, parameter

    x = parameter("x", [-1, WIDTH])
    return ir(network([x], y=ops.add(ops.multiply(x, np.float32(scale)), np.float32(edition))))


def _forest(edition):
    """One tree, with a leaf for each value of the first feature."""
    from treelite.model_builder import Metadata, ModelBuilder, PostProcessorFunc, TreeAnnotation

    builder = ModelBuilder(
        threshold_type="float32",
        leaf_output_type="float32",
        metadata=Metadata(WIDTH, "kRegressor", False, 1, [1], (1, 1)),
        tree_annotation=TreeAnnotation(1, [0], [0]),
        postprocessor=PostProcessorFunc("identity"),
        base_scores=[0.0],
    )
    builder.start_tree()
    for node in range(1, 2 * RADIX):
        builder.start_node(node)
        if node >= RADIX:
            builder.leaf(float(node - RADIX + edition * RADIX))
        else:
            threshold = (2 * node + 1) * (RADIX >> node.bit_length()) - RADIX
            children = {"left_child_key": 2 * node, "right_child_key": 2 * node + 1}
            builder.numerical_test(0, float(threshold), default_left=True, opname="<", **children)
        builder.end_node()
    builder.end_tree()
    return {"1/checkpoint.tl": builder.commit().serialize_bytes()}


def _pipeline(scale, edition):
    """Each value is the category with that code. Categories of FP32 also make the backend take that type."""
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OrdinalEncoder
    from support.tables import dumped

    x = np.arange(RADIX, dtype=np.float32).repeat(WIDTH).reshape(RADIX, WIDTH)
    pipeline = make_pipeline(OrdinalEncoder(dtype=np.float32), last := LinearRegression()).fit(x, x)
    last.coef_, last.intercept_ = np.eye(WIDTH, dtype=np.float32) * scale, np.full(WIDTH, edition, np.float32)
    return {"1/model.joblib": dumped(pipeline)}


_GRAPH = """
import sys
from despina_tensorflow.runtime import tf, v1
width, scale, edition = map(int, sys.argv[1:])
with tf.Graph().as_default() as graph:
    tf.identity(v1.placeholder("float32", [None, width], "x") * scale + edition, "y")
sys.stdout.buffer.write(graph.as_graph_def().SerializeToString())
"""


def tensorflow_model(environment):
    """It runs in a worker from TensorFlow's own environment, which also writes its files."""

    def files(scale, edition):
        command = [environment / "bin/python", "-c", _GRAPH, *map(str, (WIDTH, scale, edition))]
        return {"1/model.graphdef": subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout}

    config = _config("tensorflow") + _parameter("EXECUTION_ENV_PATH", environment)
    return _affine("tensorflow", config, 11, files, killable=True)


def _ensemble(name, first, second, expect, **options):
    steps = "".join(
        f'step {{ model_name: "{model.name}" model_version: -1 '
        f'input_map {{ key: "x" value: "{source}" }} output_map {{ key: "y" value: "{target}" }} }}\n'
        for model, source, target in ((first, "x", "between"), (second, "between", "y"))
    )
    config = f'platform: "ensemble" {_tensors()} ensemble_scheduling {{ max_inflight_requests: 4 {steps} }}'
    return Model(name, config, [{}], expect, **options)


def _sequence_models():
    # Well under the soak's patience: a sequence that is abandoned across a reload keeps the old copy until it expires.
    idle = "max_sequence_idle_microseconds: 30000000"
    config = _config("python", f"sequence_batching {{ {idle} oldest {{ max_candidate_sequences: 16 }} }}", instances=2)
    files = [_python(programs.TOTAL)(1, edition) for edition in range(EDITIONS)]
    yield Model("total", config, files, lambda x, edition: x, kind="sequence", killable=True)

    x, state, y, following = (onnx_models.tensor(name, "FP32", [None, WIDTH]) for name in ("x", "h", "y", "next"))
    nodes = [helper.make_node("Add", ["x", "h"], ["y"]), helper.make_node("Identity", ["y"], ["next"])]
    shape = f"data_type: TYPE_FP32 dims: {WIDTH}"
    kept = f'state {{ input_name: "h" output_name: "next" {shape} initial_state {{ {shape} zero_data: true }} }}'
    config = _config("onnxruntime", f"sequence_batching {{ {idle} direct {{}} {kept} }}")
    files = [{"1/model.onnx": onnx_models.build(nodes, [x, state], [y, following])}]
    yield Model("state", config, files, lambda x, edition: x, kind="sequence")


def _text_models():
    """A Hugging Face encoder whose embedding of "0:5 1:7 2:0 3:1" is those numbers, and a model that spells them."""
    words = [f"{column}:{value}" for column in range(WIDTH) for value in range(RADIX)]
    table = np.kron(np.eye(WIDTH), np.arange(RADIX)[:, None])
    files = [table_encoder(words, table + edition, "max") for edition in range(2)]
    encoder = Model("encoder", "instance_group { kind: KIND_CPU }", files, lambda x, edition: x + edition, kind="inner")
    yield encoder
    speller = [_python(programs.SPELLER)(1, 0)]
    yield Model("speller", _config("python"), speller, lambda x, _, edition: x + edition, calls=(encoder,))


def all_models():
    onnx = _affine("onnx", _config("onnxruntime", instances=2), 2, _onnx)
    python_config = _config("python", width=-1, instances=2)
    python = _affine("python", python_config, 3, _python(programs.AFFINE), wide=True, killable=True)
    pipeline = _ensemble(
        "pipeline", onnx, python, lambda x, _, a, b: python.expect(onnx.expect(x, a), b), calls=(onnx, python)
    )
    stream = stream_model("stream", editions=EDITIONS, killable=True)
    exact = _parameter("INFERENCE_PRECISION_HINT", "f32")
    queue = "dynamic_batching { default_queue_policy { max_queue_size: 40 } }"
    return [
        onnx,
        python,
        pipeline,
        stream,
        *_sequence_models(),
        _affine("isolated", _config("onnxruntime", _parameter("despina.hosting", "process")), 4, _onnx, killable=True),
        _affine("pytorch", _config("pytorch"), 5, _torch),
        _affine("openvino", _config("openvino") + exact, 6, _openvino),
        Model(
            "fil",
            'backend: "fil" instance_group { kind: KIND_CPU }',
            [_forest(edition) for edition in range(EDITIONS)],
            lambda x, edition: x[:, :1] + edition * RADIX,
            tensors=("input__0", "output__0"),
        ),
        Model(
            "caller",
            _config("python"),
            [_python(programs.CALLER)(2, 0)],
            lambda x, _, *editions: 2 * pipeline.expect(x, *editions),
            calls=pipeline.parts,
            killable=True,
        ),
        _ensemble("relay", onnx, stream, lambda x, _, a, b: onnx.expect(x, a), calls=(onnx, stream), kind="stream"),
        python_model("steady", programs.AFFINE, queue),
        *_text_models(),
        _affine("sklearn", 'backend: "sklearn"', 8, _pipeline, editions=1, tensors=("X", "predict")),
    ]
