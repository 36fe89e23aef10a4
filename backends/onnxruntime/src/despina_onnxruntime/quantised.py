"""Keeps a quantised model's products exact on an x86 processor without VNNI.

Such a processor clips the sums of products of unsigned activations and signed 8-bit weights. The session option `EXACT`
has the runtime make those weights unsigned, and does nothing on other processors. It fails for two kinds of graph.
"""

from despina_onnxruntime.wire import field, find, integers, replaced

EXACT = "session.x64quantprecision"
CONVERTER = "Avx2WeightS8ToU8Transformer"
"""The optimizer that makes the weights unsigned."""

# Field numbers in onnx.proto.
_GRAPH, _NODE, _INITIALIZER, _INPUT = 7, 1, 5, 1
_DATA_TYPE, _NAME = 2, 8
_INT8 = 3


def blames_shared_weight(error: Exception) -> bool:
    """The runtime converts a weight once for each layer that reads it, under the same name each time."""
    return "Attempt to replace the existing tensor" in str(error)


def blames_signed_activations(error: Exception) -> bool:
    """Their products do not clip, and have no kernel for unsigned weights."""
    return "NOT_IMPLEMENTED" in str(error) and "int8" in str(error)


def with_unshared_weights(model: bytes) -> bytes:
    """The model, with a copy of each INT8 weight of its main graph for every further node there that reads it."""
    return replaced(model, _GRAPH, _graph)


def _graph(graph: bytes) -> bytes:
    weights = {
        graph[slice(*name)]: tensor
        for tensor in find(graph, (0, len(graph)), _INITIALIZER)
        if integers(graph, tensor, _DATA_TYPE) == [_INT8]
        for name in find(graph, tensor, _NAME)
    }
    read: set[bytes] = set()
    copies: list[bytes] = []

    def own_name(name: bytes) -> bytes:
        if name not in weights or name not in read:
            read.add(name)
            return name
        new_name = b"%s#%d" % (name, len(copies))
        copies.append(field(_INITIALIZER, replaced(graph[slice(*weights[name])], _NAME, lambda _: new_name)))
        return new_name

    renamed = replaced(graph, _NODE, lambda node: replaced(node, _INPUT, own_name))
    return b"".join([renamed, *copies])
