"""Refuses a model whose answers come from integer constants that OpenVINO would cut down to INT32."""

from typing import Any

from despina.backend import InvalidArgument
from despina_openvino.bodies import bodies_of
from despina_openvino.integer_layers import (
    WIDE,
    is_integer,
    is_outside_int32,
    operand_layers,
)

_INFINITE = 2**63 - 1


def refuse_wide_constants(model: Any) -> None:
    """Refuse a table of values outside INT32, such as ids, from which a request's answer is taken.

    Such a value does no harm as a limit, or where the extreme of INT64 stands for infinity.
    """
    _returns_wide_constants(model)


def _returns_wide_constants(model: Any) -> bool:
    """Raises instead if the inputs have a say in such a result."""
    wide: set[int] = set()
    variable: set[int] = set()
    returns_wide = False
    for node in model.get_ordered_ops():
        kind, number = node.get_type_name(), node.get_instance_id()
        if kind == "Parameter" or any(each.get_node().get_instance_id() in variable for each in node.input_values()):
            variable.add(number)
        sources = wide.intersection(operand.get_instance_id() for operand in operand_layers(node))
        sources.update(number for body in bodies_of(node) if _returns_wide_constants(body))
        if kind == "Constant" and node.get_output_element_type(0).get_type_name() in WIDE:
            values = node.get_data()
            if is_outside_int32(values[(values < _INFINITE) & (values > -_INFINITE)]):
                wide.add(number)
        elif not sources or kind == "ShapeOf" or (kind in ("Maximum", "Minimum") and sources.isdisjoint(variable)):
            continue
        elif kind != "Result" and any(map(is_integer, node.outputs()[:1])):
            wide.add(number)
        elif number in variable:
            raise InvalidArgument(
                "the model's answers come from constants outside the range of INT32, in which OpenVINO computes; "
                "serve it on the runtime that it was made for"
            )
        elif kind == "Result":
            returns_wide = True
    return returns_wide
