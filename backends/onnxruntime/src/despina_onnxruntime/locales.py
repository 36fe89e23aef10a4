"""Lets text models load where the locale en_US.UTF-8 is not installed, as in most containers."""

from despina_onnxruntime.wire import field, integer_field, replaced, texts

MISSING = "Failed to construct locale with name:"

# Field numbers in onnx.proto.
_GRAPH, _NODE, _OPERATOR, _ATTRIBUTE = 7, 1, 4, 5
_NAME, _TEXT, _SUBGRAPH, _TYPE = 1, 4, 6, 20
_TYPE_STRING = 3

# StringNormalizer uses its locale only to change case, which this one does as English does.
_BUILT_IN = field(_NAME, b"locale") + field(_TEXT, b"C.UTF-8") + integer_field(_TYPE, _TYPE_STRING)


def with_built_in_locale(model: bytes) -> bytes:
    """The model, with the C library's own locale wherever it asks for an English one or for none."""
    return replaced(model, _GRAPH, _graph)


def _graph(graph: bytes) -> bytes:
    return replaced(graph, _NODE, _node)


def _node(node: bytes) -> bytes:
    if texts(node, (0, len(node)), _OPERATOR) != ["StringNormalizer"]:
        return replaced(node, _ATTRIBUTE, _subgraphs)
    node = replaced(node, _ATTRIBUTE, _unless_english_locale)
    if "locale" in texts(node, (0, len(node)), _ATTRIBUTE, _NAME):
        return node
    return node + field(_ATTRIBUTE, _BUILT_IN)


def _subgraphs(attribute: bytes) -> bytes:
    return replaced(attribute, _SUBGRAPH, _graph) if b"StringNormalizer" in attribute else attribute


def _unless_english_locale(attribute: bytes) -> bytes | None:
    whole = (0, len(attribute))
    language = "".join(texts(attribute, whole, _TEXT))[:3]
    return None if texts(attribute, whole, _NAME) == ["locale"] and language in ("", "en", "en_", "en-") else attribute
