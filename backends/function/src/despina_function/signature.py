"""From a function's type hints to a model's tensors, config and schema."""

import collections.abc
import contextlib
import copy
import dataclasses
import inspect
import json
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from despina.backend import Array, ConfigError, Context, Error, InvalidArgument, Request, TensorSpec, complete_config
from despina_function import values
from despina_function.decorator import ModelOptions
from despina_function.fields import LISTS, Field, field_for, unwrap, without

RESULT = "result"
"""The name of the output of a function whose result has no fields of its own."""

_STREAMS = ("Iterator", "Iterable", "Generator", "AsyncIterator", "AsyncIterable", "AsyncGenerator")
_REQUIRED = inspect.Parameter.empty


class Signature:
    """One function's inputs and outputs. It is built at load, and converts each request and result.

    `batched` says that the function takes and returns lists. `batch_axis` says that the tensors start with one, which
    a config may also ask of a function that takes one row at a time.
    """

    def __init__(self, target: Any, options: ModelOptions, config: Mapping[str, Any]) -> None:
        function = _function_of(target)
        layers = (function, inspect.unwrap(function))
        streams_async = any(map(inspect.isasyncgenfunction, layers))
        self.streams = streams_async or any(map(inspect.isgeneratorfunction, layers))
        self.is_async = streams_async or any(map(inspect.iscoroutinefunction, layers))
        self.batched = options.max_batch_size > 0
        self.batch_axis: bool = self.batched or config["max_batch_size"] > 0
        if self.streams and self.batch_axis:
            raise InvalidArgument(f"'{options.name}' is a generator, so it cannot have a max_batch_size")
        self._options = options
        self._description = inspect.cleandoc(target.__doc__ or function.__doc__ or "")
        self.inputs: dict[str, Field] = {}
        self.outputs: dict[str, Field] = {}
        self._defaults: dict[str, Any] = {}
        self._copied: set[str] = set()
        """The arguments whose default a function could change."""
        self._has_fields = False
        """Whether each field of a result is an output."""
        hints = typing.get_type_hints(function, include_extras=True)
        parameters = list(inspect.signature(function).parameters.values())
        if inspect.isclass(target) and not isinstance(inspect.getattr_static(target, "__call__"), staticmethod):
            del parameters[0]
        for parameter in parameters:
            with self._naming(f"argument '{parameter.name}'"):
                self._add_input(parameter, hints.get(parameter.name, Any))
        with self._naming("the result"):
            self._add_outputs(hints.get("return", Any))
        self._readers = [(name, field.reader(self.batch_axis)) for name, field in self.inputs.items()]

    @contextlib.contextmanager
    def _naming(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InvalidArgument(f"{part} of '{self._options.name}' cannot be served: {error}") from None

    def _add_input(self, parameter: inspect.Parameter, hint: Any) -> None:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError("a request's fields are passed by name, so *args, **kwargs and / cannot be used")
        default = parameter.default
        if type(default).__name__ == "FieldInfo":
            raise TypeError("write Annotated[TYPE, Field(...)], so that its default stays an ordinary value")
        if self.batched:
            hint = _item_of(hint)
            if default is not _REQUIRED:
                if not isinstance(default, (list, tuple)) or len(default) != 1:
                    raise TypeError("with max_batch_size, a default is a list of one item, which each row may take")
                default = default[0]
        hint, nullable = without(hint, type(None))
        if default is not _REQUIRED or nullable:
            self._defaults[parameter.name] = None if default is _REQUIRED else default
        if _is_mutable_data(default):
            self._copied.add(parameter.name)
        self.inputs[parameter.name] = field_for(hint, output=False)

    def _add_outputs(self, hint: Any) -> None:
        if self.streams and hint is not Any:
            origin = typing.get_origin(hint) or hint
            if origin not in [getattr(collections.abc, name) for name in _STREAMS]:
                raise TypeError("a generator's hint is Iterator[TYPE] or AsyncIterator[TYPE]")
            hint = (typing.get_args(hint) or (Any,))[0]
        if self.batched:
            hint = without(_item_of(hint), BaseException)[0]
        hints = _fields_of(unwrap(hint)[0])
        self._has_fields = bool(hints)
        for name, each in (hints or {RESULT: hint}).items():
            self.outputs[name] = field_for(each, output=True, ragged=not self.batch_axis)

    # For each request.

    def read(self, inputs: Mapping[str, Array], rows: int) -> dict[str, list[Any]]:
        """Each argument's value in each row of one request."""
        columns = {}
        for name, read in self._readers:
            tensor = inputs.get(name)
            if tensor is None:
                columns[name] = self._default_rows(name, rows)
                continue
            try:
                columns[name] = read(tensor)
            except Exception as error:
                # Both libraries end with the path inside the value.
                reason, _, path = str(error).partition(" - at `$")
                raise InvalidArgument(f"invalid field '{name}{path.rstrip('`')[:200]}': {reason[:500]}") from None
        return columns

    def read_together(self, requests: Sequence[Request]) -> dict[str, list[Any]]:
        """Each argument's value in each row of a batch. If it raises, `read` tells which request is at fault."""
        columns = {}
        for name, read in self._readers:
            tensors = [request.inputs[name] for request in requests if name in request.inputs]
            if len(tensors) == len(requests) and self.inputs[name].form == "value":
                columns[name] = read(np.concatenate(tensors))
                continue
            column: list[Any] = []
            for request in requests:
                tensor = request.inputs.get(name)
                column += self._default_rows(name, request.rows) if tensor is None else read(tensor)
            columns[name] = column
        return columns

    def _default_rows(self, name: str, rows: int) -> list[Any]:
        """Each row has its own copy, or what a function adds to a default list would reach the next client."""
        default = self._defaults[name]
        return [copy.deepcopy(default) for _ in range(rows)] if name in self._copied else [default] * rows

    def write(self, results: Sequence[Any]) -> dict[str, Array]:
        """Each output, with a row for each result."""
        outputs = {}
        for name, field in self.outputs.items():
            try:
                column = results
                if self._has_fields:
                    column = [each[name] if isinstance(each, dict) else getattr(each, name) for each in results]
                outputs[name] = field.write(column)
            except Exception as error:
                reason = "it is missing" if isinstance(error, (KeyError, AttributeError)) else error
                raise Error(f"output '{name}' does not fit its type hint: {reason}") from None
        return outputs

    # For the engine.

    def complete(self, context: Context) -> dict[str, Any]:
        """The config, with whatever it leaves open taken from the hints and the decorator."""
        config = copy.deepcopy(context.config)
        if context.auto_complete:
            self._fill(config)
        if config.get("model_transaction_policy", {}).get("decoupled", False) != self.streams:
            raise ConfigError("a model is decoupled if and only if its function yields", "model_transaction_policy")
        axis = (-1,) if self.batch_axis else ()
        inputs, outputs = (
            [
                TensorSpec(name, field.datatype, (*axis, *field.dims), optional=name in optional)
                for name, field in fields.items()
            ]
            for fields, optional in ((self.inputs, self._defaults), (self.outputs, {}))
        )
        return complete_config(dataclasses.replace(context, config=config), inputs, outputs)

    def _fill(self, config: dict[str, Any]) -> None:
        options = self._options
        config["max_batch_size"] = config["max_batch_size"] or options.max_batch_size
        if self.batched and "dynamic_batching" not in config and "sequence_batching" not in config:
            config["dynamic_batching"] = {"max_queue_delay_microseconds": round(options.max_queue_delay_ms * 1000)}
        if options.instances > 1:
            config["instance_group"] = config["instance_group"] or [{"count": 0}]
            for group in config["instance_group"]:
                group["count"] = group["count"] or options.instances
        if self.streams:
            config.setdefault("model_transaction_policy", {"decoupled": True})
        if not config["input"]:
            for name, field in self.inputs.items():
                # The function gets a list of rows, so rows of different lengths can share a batch.
                ragged = self.batched and -1 in field.dims
                extra = {"optional": name in self._defaults, "allow_ragged_batch": ragged}
                config["input"].append(_entry(name, field) | extra)
        if not config["output"]:
            config["output"] = [_entry(name, field) for name, field in self.outputs.items()]

    def plain(self) -> dict[str, Any]:
        """The metadata's `properties.plain`, which tells the plain routes what the tensors hold."""
        plain: dict[str, Any] = {
            "inputs": {name: self._plain_input(name, field) for name, field in self.inputs.items()},
            "outputs": {name: field.plain for name, field in self.outputs.items()},
        }
        if not self._has_fields:
            plain["answer"] = RESULT
        if self._description:
            plain["description"] = self._description
        return plain

    def _plain_input(self, name: str, field: Field) -> dict[str, Any]:
        if "schema" not in field.plain:
            return field.plain
        schema = dict(field.plain["schema"])
        if (default := self._defaults.get(name)) is not None:
            with contextlib.suppress(TypeError, ValueError):  # JSON cannot show every default.
                schema["default"] = json.loads(values.dump_json(default))
        return field.plain | {"schema": schema, "example": values.example_of(schema)}


def _function_of(target: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = target
    if inspect.isclass(target):
        if not any("__call__" in vars(each) for each in target.__mro__):
            raise InvalidArgument(f"class {target.__name__} needs a __call__ method, which answers each request")
        function = target.__call__
    return function


def _is_mutable_data(value: Any) -> bool:
    """Not a marker such as `object()`, which is known by its identity, nor anything that cannot be copied."""
    compares_by_value = any("__eq__" in vars(kind) for kind in type(value).__mro__[:-1])
    try:
        return (compares_by_value or dataclasses.is_dataclass(value)) and copy.deepcopy(value) is not value
    except Exception:
        return False


def _item_of(hint: Any) -> Any:
    inner = unwrap(hint)[0]
    if inner is not Any and (typing.get_origin(inner) or inner) not in LISTS:
        raise TypeError("with max_batch_size it has an item for each row, so its hint must be list[TYPE]")
    return (typing.get_args(inner) or (Any,))[0]


def _fields_of(hint: Any) -> dict[str, Any]:
    """The hints of a dataclass, a NamedTuple or a TypedDict whose keys are all required. Nothing for other types."""
    if not isinstance(hint, type) or typing.get_origin(hint) or hasattr(hint, "__pydantic_validator__"):
        return {}
    if dataclasses.is_dataclass(hint):
        names = [field.name for field in dataclasses.fields(hint)]
    elif issubclass(hint, tuple):
        names = list(getattr(hint, "_fields", ()))
    elif hasattr(hint, "__optional_keys__") and not hint.__optional_keys__:
        if "Required" in str(hint.__annotations__):
            return {}  # Python overlooks `NotRequired` in a hint that is a string.
        names = list(hint.__annotations__)
    else:
        return {}
    hints = typing.get_type_hints(hint, include_extras=True)
    return {name: hints.get(name, Any) for name in names}


def _entry(name: str, field: Field) -> dict[str, Any]:
    return {"name": name, "data_type": f"TYPE_{field.datatype.replace('BYTES', 'STRING')}", "dims": list(field.dims)}
