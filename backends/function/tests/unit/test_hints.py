import json
import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypedDict

import numpy as np
import pydantic
import pytest
from numpy.typing import NDArray

import despina
from despina.backend import as_tensor
from despina_function.decorator import options_of
from despina_function.finder import find_models
from despina_function.signature import Signature


def signature(hint=int, result=int, **options):
    def function(x): ...

    function.__annotations__ = {"x": hint, "return": result}
    return Signature(function, options_of(despina.model(**options)(function)), {"max_batch_size": 0})


def read(hint, *elements):
    return signature(hint).read({"x": as_tensor(list(elements))}, 1)["x"][0]


class Line(pydantic.BaseModel):
    sku: str = pydantic.Field(alias="SKU")
    count: int = pydantic.Field(1, gt=0)


class Order(pydantic.BaseModel):
    lines: list[Line]
    parent: "Order | None" = None


@dataclass
class Sample:
    weights: NDArray[np.int8]


@dataclass(frozen=True)
class Option:
    name: str
    level: int = 3


class Pair(NamedTuple):
    label: str
    score: float


class Scored(TypedDict):
    label: str
    score: float


def test_a_model_stays_an_ordinary_function():
    def double(x: int) -> int:
        return 2 * x

    assert despina.model(double) is double
    assert despina.model(max_batch_size=2)(double)(4) == 8
    with pytest.raises(despina.Error, match=r"monkeypatch despina\.call"):
        despina.call("other", x=1)


@pytest.mark.parametrize("options", [{"instances": 0}, {"max_batch_size": True}, {"max_queue_delay_ms": 1}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        despina.model(**options)


def test_the_decorator_imports_no_library_and_says_what_to_install():
    script = """
import sys, despina
assert "despina_function" not in sys.modules
sys.modules["despina_function"] = None
try:
    despina.model(print)
except ImportError as error:
    print(error)
del sys.modules["despina_function"]
despina.model(lambda: 0)
print({"msgspec", "pydantic", "PIL", "pluggy", "google"} & sys.modules.keys())
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.endswith("pip install ./backends/function\nset()\n")


def test_pydantic_checks_its_own_models():
    assert read(Order, '{"lines": [{"SKU": "a"}]}') == Order(lines=[Line(SKU="a")])
    with pytest.raises(despina.InvalidArgument, match=r"'x\.lines\[0\]\.count': Input should be greater than 0"):
        read(Order, '{"lines": [{"SKU": "a", "count": 0}]}')
    with pytest.raises(despina.InvalidArgument, match=r"'x\[1\]': Input should be less than 5"):
        read(list[Annotated[int, pydantic.Field(lt=5)]], 1, 7)
    written = signature(result=Line).write([Line(SKU="a")])["result"].item()
    assert json.loads(written) == {"SKU": "a", "count": 1}


def test_a_result_may_be_of_a_type_that_could_not_be_read():
    written = signature(result=list[Sample | Pair | dict[str, np.float32]]).write([[Sample(np.int8([1]))]])
    assert written["result"].item() == b'[{"weights":[1]}]'


def test_a_value_that_was_read_is_written_with_its_defaults():
    options = read(dict[str, list[Option]], '{"a": [{"name": "b"}]}')
    assert json.loads(signature(result=dict).write([options])["result"].item()) == {"a": [{"name": "b", "level": 3}]}


def test_a_schema_has_no_references():
    plain = signature(Order).plain()["inputs"]["x"]
    assert "$ref" not in json.dumps(plain)
    assert plain["schema"]["properties"]["lines"]["items"]["required"] == ["SKU"]
    assert Order.model_validate(plain["example"]).lines[0].sku == "text"


def test_an_array_inside_json_keeps_its_values():
    assert read(Sample, '{"weights": [1, 2]}').weights.dtype == np.int8
    with pytest.raises(despina.InvalidArgument, match=r"'x\.weights': a value is outside the range of int8"):
        read(Sample, '{"weights": [300]}')


@pytest.mark.parametrize(
    ("hint", "datatype", "dims"),
    [
        (bool, "BOOL", (1,)),
        (np.float32, "FP32", (1,)),
        (float | None, "FP64", (1,)),
        (Literal[1, 2], "INT64", (1,)),
        (list[int], "INT64", (-1,)),
        (list[list[int]], "BYTES", (1,)),
        (np.ndarray, "FP64", (-1,)),
        (NDArray[np.uint8], "UINT8", (-1,)),
        (np.ndarray[tuple[int, Literal[3]], np.dtype[np.float16]], "FP16", (-1, 3)),
        (Annotated[NDArray[np.float32] | None, (2, 2)], "FP32", (2, 2)),
    ],
)
def test_a_hint_gives_a_tensor(hint, datatype, dims):
    field = signature(hint).inputs["x"]
    assert (field.datatype, field.dims) == (datatype, dims)


@pytest.mark.parametrize(("hint", "value"), [(Pair, Pair("a", 0.5)), (Scored, {"label": "a", "score": 0.5})])
def test_each_field_of_a_result_is_an_output(hint, value):
    outputs = signature(result=hint).write([value])
    assert {name: tensor.item() for name, tensor in outputs.items()} == {"label": b"a", "score": 0.5}


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (int, 1.5),
        (int, 2**63),
        (int, [1]),
        (float, None),
        (float, "1"),
        (str, b"a"),
        (list[str], "ab"),
        (Literal["a"], "b"),
        (NDArray[np.float32], np.ones((2, 2))),
        (dict, {"a": object()}),
    ],
)
def test_a_wrong_result_is_never_converted_in_silence(hint, value):
    with pytest.raises(despina.Error, match="output 'result' does not fit its type hint") as caught:
        signature(result=hint).write([value])
    assert caught.value.code is despina.Code.INTERNAL


def test_what_cannot_be_served_is_refused_at_load():
    with pytest.raises(despina.Error, match=r"argument 'x' .* must be list\[TYPE\]"):
        signature(int, list[int], max_batch_size=2)

    @despina.model(max_batch_size=2)
    def numbers(x: list[int]) -> Iterator[int]:
        yield 1

    with pytest.raises(despina.Error, match="is a generator"):
        Signature(numbers, options_of(numbers), {"max_batch_size": 0})


@pytest.mark.parametrize(
    ("source", "models"),
    [
        ("import despina as d\n@d.model\ndef a(): ...\n@d.model(name='b-1')\nclass B: ...", ("a", "b-1")),
        ("\ufefffrom despina import model as m\r\n@m()\r\nasync def a(): ...\r\nraise SystemExit", ("a",)),
        ("import despina\nfrom other import model\n@model\ndef a(): ...", None),
        ("import despina\n@despina.model\ndef a(): ...\nclass TritonPythonModel: ...", None),
        ("import despina\nprint 'no decorator, so the fault is not ours to report'", None),
    ],
)
def test_models_are_found_without_running_the_file(tmp_path, source, models):
    (tmp_path / "app.py").write_bytes(source.encode())
    found = find_models(tmp_path / "app.py")
    assert (found and found.models) == models


@pytest.mark.parametrize(
    ("source", "fault"),
    [
        ("@despina.model(name=NAME)\ndef a(): ...", "app.py:2: name= must be a string literal"),
        ("@despina.model(name='../a')\ndef a(): ...", "app.py:2: name= must be"),
        ("@despina.model\ndef a(): ...\n@despina.model\ndef a(): ...", "app.py:4: two models are named 'a'"),
        ("if True:\n @despina.model\n def a(): ...", "app.py:3: model 'a' must be defined at the top level"),
    ],
)
def test_a_name_must_be_certain(tmp_path, source, fault):
    (tmp_path / "app.py").write_text(f"import despina\n{source}")
    with pytest.raises(despina.InvalidArgument, match=fault):
        find_models(tmp_path / "app.py")


def test_imports_and_data_files_are_followed(tmp_path):
    files = {
        "app.py": "import despina, json\nfrom a import b\n@despina.model\ndef f(): open('absent.txt')",
        "a/__init__.py": "from . import c\nfrom .... import far",
        "a/b.py": "import d",
        "a/c.py": "'weights.npy'",
        "d.py": "import app",
        "unused.py": "",
        "weights.npy": "",
    }
    (tmp_path / "a").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    found = find_models(tmp_path / "app.py")
    assert (found.modules, found.data) == (("a/__init__.py", "a/b.py", "a/c.py", "d.py"), ("weights.npy",))


@pytest.mark.parametrize("container", [list, tuple])
def test_each_row_gets_its_own_copy_of_a_default(container):
    default = container([[]])

    def chat(history: list[list[str]] = default) -> str: ...

    made = Signature(chat, options_of(despina.model(chat)), {"max_batch_size": 0})
    first, second = made.read({}, 2)["history"]
    first[0].append("private")
    assert second[0] == made.read({}, 1)["history"][0][0] == []


def test_so_does_a_record_that_compares_by_identity():
    @dataclass(eq=False)
    class Options:
        seen: list[str]

    default = Options([])

    def chat(options: Options = default) -> str: ...

    made = Signature(chat, options_of(despina.model(chat)), {"max_batch_size": 0})
    made.read({}, 1)["options"][0].seen.append("private")
    assert made.read({}, 1)["options"][0].seen == []


@pytest.mark.parametrize("default", [object(), {"lock": threading.Lock()}])
def test_a_marker_or_what_cannot_be_copied_is_passed_as_it_is(default):
    def limited(limit: int = default) -> str: ...

    made = Signature(limited, options_of(despina.model(limited)), {"max_batch_size": 0})
    assert made.read({}, 1)["limit"][0] is default
