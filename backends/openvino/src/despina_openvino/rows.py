"""What a model's layers say about joining requests."""

from collections.abc import Mapping, Sequence
from typing import Any

from despina.backend import RowHints

# The size of their results depends on their inputs' values.
_SELECTORS = ("NonZero", "Unique", "NonMaxSuppression", "MatrixNms", "MulticlassNms", "NMSRotated", "GenerateProposals")
# The inputs that say how much to allocate.
_SIZES = {"Broadcast": (1,), "Interpolate": (1, 2), "OneHot": (1,), "Pad": (1, 2), "Range": (0, 1, 2), "Tile": (1,)}
_DIVISIONS = ("Divide", "Mod", "FloorMod")


def hints(model: Any, inputs: Mapping[str, int], outputs: Sequence[int]) -> RowHints:
    """`inputs` and `outputs` have the places of the tensors that are served."""
    from_values: set[int] = set()  # The layers that read the inputs' values, rather than their shapes or only weights.
    selected: set[int] = set()  # Those whose size the values choose.
    objection = doubt = hazard = ""
    for node in model.get_ordered_ops():
        kind, number = node.get_type_name(), node.get_instance_id()
        sources = [value.get_node().get_instance_id() for value in node.input_values()]
        reads = [source in from_values for source in sources]
        if kind == "Parameter" or (any(reads) and kind != "ShapeOf"):
            from_values.add(number)
        # A scatter has the shape of its first input, however many elements were selected.
        shaped_by = sources[:1] if kind.startswith("Scatter") else sources
        if (kind in _SELECTORS and any(reads)) or not selected.isdisjoint(shaped_by):
            selected.add(number)
        if kind in ("If", "Loop") and reads[0]:
            objection = f"the inputs' values steer its {kind} layer, once for the whole batch"
        if kind in ("ReduceMin", "ReduceMax") and reads[0] and _is_one_number(node.get_output_partial_shape(0)):
            doubt = f"its {kind} layer gives one number for the whole batch, as in dynamic quantisation"
        if kind == "Loop":
            hazard = "nothing bounds the time that its Loop layer takes"
        elif any(reads[place] for place in _SIZES.get(kind, ()) if place < len(reads)):
            hazard = f"their values say how much work a {kind} layer does"
        elif kind in _DIVISIONS and reads[1] and node.get_output_element_type(0).is_integral():
            hazard = f"a {kind} layer divides by them"
    if any(model.outputs[place].get_node().get_instance_id() in selected for place in outputs):
        objection = "the size of an output depends on the inputs' values"
    layouts = {name: model.inputs[place].get_node().get_layout() for name, place in inputs.items()}
    axes = {name: "N" for name, layout in layouts.items() if layout.has_name("N") and not layout.get_index_by_name("N")}
    return RowHints(first_axes=axes, objection=objection, doubt=doubt, hazard=hazard)


def _is_one_number(shape: Any) -> bool:
    return bool(shape.is_static) and all(size == 1 for size in shape.to_shape())
