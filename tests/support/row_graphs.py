"""ONNX graphs whose rows are known to be independent, or known not to be. `x` and `y` have a variable first axis."""

import numpy as np
from onnx import TensorProto
from onnx.helper import make_node
from support.onnx_models import build, tensor

WIDTH = 4


class Chain:
    """Layers that each map [rows, WIDTH] to [rows, WIDTH]."""

    def __init__(self, random):
        self.random = random
        self.nodes, self.weights, self.last = [], {}, "x"

    def constant(self, value, dtype=np.float32):
        name = f"c{len(self.weights)}"
        self.weights[name] = np.asarray(value, dtype)
        return name

    def axes(self, *values):
        return self.constant(values, np.int64)

    def op(self, operator, *inputs, outputs=1, **attributes):
        names = [f"t{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(make_node(operator, list(inputs), names, **attributes))
        return names[0] if outputs == 1 else names

    def model(self, first_axes=(None, None), width=(WIDTH,)):
        nodes = [*self.nodes, make_node("Identity", [self.last], ["y"])]
        x, y = tensor("x", "FP32", [first_axes[0], WIDTH]), tensor("y", "FP32", [first_axes[1], *width])
        return build(nodes, [x], [y], self.weights)


def _dense(c, x):
    # Orthogonal, so that no layer loses what an earlier one has mixed in.
    return c.op("MatMul", x, c.constant(np.linalg.qr(c.random.normal(size=(WIDTH, WIDTH)))[0]))


def _rows(c, x):
    return c.op("Cast", c.op("Gather", c.op("Shape", x), c.axes(0)), to=TensorProto.FLOAT)


def _reversed(c, x):
    return c.op("Slice", x, c.axes(-1), c.axes(-(2**62)), c.axes(0), c.axes(-1))


def _quantised(c, x):
    values, scale, zero = c.op("DynamicQuantizeLinear", x, outputs=3)
    return c.op("DequantizeLinear", values, scale, zero)


def _rescaled_if_any_is_large(c, x):
    large = c.op("Greater", c.op("ReduceMax", c.op("Abs", x)), c.constant(50))
    return c.op("Where", large, c.op("Div", x, c.constant(255)), x)


def _kept_above(c, x, threshold):
    score = c.op("ReduceMax", x, axes=[1], keepdims=0)
    return c.op("Compress", x, c.op("Greater", score, c.constant(threshold)), axis=0)


def _masked_assignment(c, x):
    """What `x[x < 0] *= 2` exports as: a selection that leaves the shape alone."""
    places = c.op("Transpose", c.op("NonZero", c.op("Less", x, c.constant(0))))
    return c.op("ScatterND", x, places, c.op("Mul", c.op("GatherND", x, places), c.constant(2)))


def lagged(lag, weight=1.0):
    """y[t] = x[t] - weight * x[t - lag], with zeros beyond the ends. A negative lag looks ahead."""

    def layer(c, x):
        padded = c.op("Pad", x, c.axes(max(lag, 0), 0, max(-lag, 0), 0))
        start, end = (0, -lag) if lag > 0 else (-lag, 2**62)
        shifted = c.op("Slice", padded, c.axes(start), c.axes(end), c.axes(0))
        return c.op("Sub", x, c.op("Mul", shifted, c.constant(weight)))

    return layer


ROW_WISE = {
    "dense": _dense,
    "bias": lambda c, x: c.op("Add", x, c.constant(c.random.normal(size=WIDTH))),
    "leaky_relu": lambda c, x: c.op("LeakyRelu", x, alpha=0.3),
    "gate": lambda c, x: c.op("Add", x, c.op("Softmax", x, axis=1)),
    "running_sum": lambda c, x: c.op("CumSum", x, c.constant(1, np.int64)),
    "residual_norm": lambda c, x: c.op("Add", x, c.op("LayerNormalization", x, c.constant(np.ones(WIDTH)))),
    "reshape_by_shape": lambda c, x: c.op("Reshape", c.op("Reshape", x, c.axes(-1)), c.op("Shape", x)),
    "transposed_twice": lambda c, x: c.op("Transpose", c.op("Neg", c.op("Transpose", x))),
    "masked_assignment": _masked_assignment,
}
ACROSS_ROWS = {
    "centre": lambda c, x: c.op("Sub", x, c.op("ReduceMean", x, axes=[0])),
    "softmax_over_time": lambda c, x: c.op("Softmax", x, axis=0),
    "running_sum": lambda c, x: c.op("CumSum", x, c.constant(0, np.int64)),
    "running_sum_backwards": lambda c, x: c.op("CumSum", x, c.constant(0, np.int64), reverse=1),
    "reverse": _reversed,
    "sort": lambda c, x: c.op("TopK", x, c.op("Gather", c.op("Shape", x), c.axes(0)), axis=0, outputs=2)[0],
    "attention": lambda c, x: c.op("MatMul", c.op("Softmax", c.op("MatMul", x, c.op("Transpose", x))), x),
    "divide_by_count": lambda c, x: c.op("Div", x, _rows(c, x)),
    "divide_by_largest": lambda c, x: c.op("Div", x, c.op("ReduceMax", c.op("Abs", x))),
    "rescale_if_any_is_large": _rescaled_if_any_is_large,
    "quantise": _quantised,
    "filter": lambda c, x: _kept_above(c, x, 0.5),
    "filter_that_rarely_drops": lambda c, x: _kept_above(c, x, -1e6),
    "repeat": lambda c, x: c.op("Concat", x, x, axis=0),
    "pool": lambda c, x: c.op("ReduceMean", x, axes=[0]),
}

# These show only in a batch of more than three rows, and some only in one of 64.
FAR_ACROSS_ROWS = {
    "lag_3": lagged(3),
    "lag_7": lagged(7),
    "lag_63": lagged(63),
    "lead_24": lagged(-24),
    "faint_lag_7": lagged(7, 1e-3),
    "faint_lead_63": lagged(-63, 1e-3),
}


def generated(seed, across=None):
    """Up to six row-wise layers, with the layer `across` somewhere among them, and axes named in a usual way."""
    random = np.random.default_rng(seed)
    layers = [ROW_WISE[name] for name in random.choice(list(ROW_WISE), random.integers(1, 7))]
    if across:
        layers.insert(random.integers(len(layers) + 1), (ACROSS_ROWS | FAR_ACROSS_ROWS)[across])
    chain = Chain(random)
    for layer in layers:
        chain.last = layer(chain, chain.last)
    names = [(None, None), ("batch", "batch"), ("N", "batch_size"), ("unk__6", "unk__7"), ("rows", "Addy_dim_0")]
    return chain.model(names[random.integers(len(names))])


def detector(first_axes=("images", "detections")):
    """The scores above one half, from all of the images."""
    nodes = [
        make_node("Reshape", ["x", "flat"], ["scores"]),
        make_node("Greater", ["scores", "half"], ["found"]),
        make_node("Compress", ["scores", "found"], ["y"], axis=0),
    ]
    x, y = tensor("x", "FP32", [first_axes[0], 2]), tensor("y", "FP32", [first_axes[1]])
    return build(nodes, [x], [y], {"flat": np.int64([-1]), "half": np.float32(0.5)})


def single(layer, first_axes=(None, None)):
    chain = Chain(np.random.default_rng(0))
    chain.last = layer(chain, "x")
    return chain.model(first_axes)
