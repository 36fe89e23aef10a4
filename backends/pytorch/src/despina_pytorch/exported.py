"""Programs written by `torch.export.save`."""

import re
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.export.passes
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from despina.backend import Array, InvalidArgument
from despina_pytorch import training, trees
from despina_pytorch.naming import Slot, last_word, result_slot
from despina_pytorch.program import Program
from despina_pytorch.tensors import DATATYPES, datatype

# PyTorch's reader keeps its state in a global.
_reading = threading.Lock()

_SYMBOLIC = {torch.SymInt: "INT64", torch.SymFloat: "FP64", torch.SymBool: "BOOL"}
_INDEXING = re.compile(r"embedding|index|gather|scatter|take|put|one_hot|loss|multinomial|assert_async")


class Exported(Program):
    def __init__(self, file: Path, device: torch.device | None) -> None:
        with _reading, file.open("rb") as stream:
            program = _load(stream)
            if device is not None:
                program = torch.export.passes.move_to_device_pass(program, device)
            self.module = program.module()
        examples = {node.name: node.meta.get("val") for node in program.graph.nodes}
        self._read_inputs(program, examples)
        results = [spec.arg for spec in program.graph_signature.output_specs if spec.kind == OutputKind.USER_OUTPUT]
        paths = trees.spec_paths(pytree.treespec_dumps(program.call_spec.out_spec))
        self._results = {
            place: path
            for place, (path, result) in enumerate(zip(paths, results, strict=True))
            if _is_servable(examples.get(result.name))
        }
        self.outputs = [
            result_slot(path, *_form(examples[results[place].name], "")) for place, path in self._results.items()
        ]
        self.training_operator = training.in_export(program)
        self._read_rows(program, [examples[results[place].name] for place in self._results])

    def _read_rows(self, program: Any, results: Sequence[Any]) -> None:
        """Export has worked out each size in terms of the inputs' sizes, or else knows that values choose it."""
        taken = {_first_size(example) for example in self._examples}
        if any(size is not None and size not in taken for size in map(_first_size, results)):
            self.objection = "the first dimension of an output is not that of the inputs"
        operators = {
            getattr(node.target, "__name__", "").partition(".")[0]
            for module in program.graph_module.modules()
            if isinstance(module, torch.fx.GraphModule)
            for node in module.graph.nodes
        }
        if steering := sorted(operators & {"cond", "while_loop"}):
            self.objection = f"its {steering[0]} operator decides once for the whole batch"
        if unbounded := sorted(operators & {"item", "_local_scalar_dense", "while_loop"}):
            self.hazard = f"their values may say how much work it does, through {unbounded[0]}"
        self.may_fault_gpu = any(_INDEXING.search(operator) for operator in operators)

    def _read_inputs(self, program: Any, examples: Mapping[str, Any]) -> None:
        self._spec = program.call_spec.in_spec
        given = [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]
        # An argument that is no tensor was fixed at export, and must be passed again.
        self._constants = [getattr(argument, "value", None) for argument in given]
        self._places = [place for place, argument in enumerate(given) if not hasattr(argument, "value")]
        self._examples = [examples[given[place].name] for place in self._places]
        words = program.module_call_graph[0].signature.forward_arg_names or ()
        paths = trees.spec_paths(pytree.treespec_dumps(self._spec))
        self.inputs = [
            argument_slot(paths[place], *_form(example, f"input '{given[place].name}'"), words)
            for place, example in zip(self._places, self._examples, strict=True)
        ]
        firsts = [size for example in self._examples for size in getattr(example, "shape", ())[:1]]
        ranges = [program.range_constraints.get(size.node.expr) for size in firsts if isinstance(size, torch.SymInt)]
        self.batch_limit = min((int(one.upper) for one in ranges if one and one.upper < 2**31), default=None)

    def convert(self, index: int, name: str, value: torch.Tensor | Array) -> Any:
        assert isinstance(value, torch.Tensor)
        example = self._examples[index]
        return value.to(example.device) if isinstance(example, torch.Tensor) else value.item()

    def __call__(self, values: Mapping[int, Any]) -> Sequence[tuple[trees.Path, Any]]:
        assert self.module is not None
        flat = self._constants.copy()
        for index, value in values.items():
            flat[self._places[index]] = value
        arguments, keywords = pytree.tree_unflatten(flat, self._spec)
        try:
            results = pytree.tree_leaves(self.module(*arguments, **keywords))
        except AssertionError as error:
            raise InvalidArgument(f"the inputs break a condition that was fixed at export: {error}") from None
        return [(path, results[place]) for place, path in self._results.items()]


def argument_slot(path: trees.Path, kind: str | None, shape: tuple[int, ...] | None, words: Sequence[str] = ()) -> Slot:
    """The slot at a path into `(args, kwargs)`, where `words` name the positional arguments."""
    place = path[1]
    word = words[place] if len(path) == 2 and isinstance(place, int) and place < len(words) else last_word(path)
    return Slot((trees.spell("KWARGS" if path[0] else "ARGS", path[1:]),), word, kind, shape)


def _load(stream: Any) -> Any:
    # `torch.export.load` logs why it failed, and raises something else.
    from torch.export.pt2_archive._package import load_pt2

    try:
        programs = load_pt2(stream).exported_programs
    except RuntimeError as error:
        stream.seek(0)
        try:
            return torch.export.load(stream)  # It also reads the format of PyTorch 2.7.
        except RuntimeError:
            raise error from None
    if "model" not in programs and len(programs) != 1:
        raise InvalidArgument(f"the archive holds the programs {', '.join(programs)}, but none named 'model'")
    return programs.get("model") or next(iter(programs.values()))


def _is_servable(example: Any) -> bool:
    return example.dtype in DATATYPES if isinstance(example, torch.Tensor) else type(example) in _SYMBOLIC


def _form(example: Any, what: str) -> tuple[str, tuple[int, ...]]:
    if not isinstance(example, torch.Tensor):
        return _SYMBOLIC[type(example)], ()
    shape = tuple(size if isinstance(size, int) else _fixed(size) for size in example.shape)
    return datatype(example.dtype, what), shape


def _first_size(example: Any) -> Any:
    """The formula of a tensor's first dimension, if that varies."""
    size = next(iter(getattr(example, "shape", ())), None)
    return size.node.expr if isinstance(size, torch.SymInt) and not size.node.expr.is_number else None


def _fixed(size: Any) -> int:
    return int(size.node.expr) if size.node.expr.is_number else -1
