"""Facts about the public Python modules. Annotations are left out, since each Python and numpy prints them its way."""

import ast
import dataclasses
import enum
import importlib
import inspect
import pkgutil
import re
import textwrap

from compatibility.public_api.packages import ROOT, extensions, without_ray

import despina.plugins
from despina.server import hookspecs

MODULES = (
    "despina",
    "despina.backend",
    "despina.plugins",
    "despina.testing",
    "despina_python.testing",
    "triton_python_backend_utils",
    "tritonfrontend",
    "tritonserver",
)
# The values of their constants, such as the words of an error, are not promised.
PLUGIN_MODULES = (
    *(module.name for module in pkgutil.iter_modules(despina.plugins.__path__, "despina.plugins.")),
    "despina.backend.cuda",
)
# Only the server makes these, so their constructors are private.
HANDED_OUT = {"Call", "Client", "InferenceResponseSender", "InferenceTrace", "Metric", "Metrics", "ResponseIterator"}
HANDED_OUT |= {"AsyncResponseIterator", "ModelDictionary"}
HANDED_OUT |= {"AccessSettings", "GrpcSettings", "HttpSettings", "LimitSettings"}
_PROTOCOLS = {
    f"__{name}__"
    for name in ["aenter", "aiter", "await", "call", "dlpack", "dlpack_device", "enter", "getitem", "iter", "next"]
}
_OURS = ("despina", "triton_python_backend_utils", "tritonfrontend", "tritonserver")
# A class is described under the first name that it was released with, though these come earlier in MODULES.
_SECOND_NAMES = ("despina.InvalidArgument",)
_PYTEST = ("test_", "pytest_", "setup_", "teardown_")


@without_ray()
def python_facts():
    facts, homes = {"despina.__version__": ""}, {}
    modules = (*map(importlib.import_module, MODULES + PLUGIN_MODULES), *extensions())
    exports = {
        f"{each.__name__}.{name}": getattr(each, name) for each in modules for name in getattr(each, "__all__", ())
    }
    for path in sorted(exports, key=lambda path: path in _SECOND_NAMES):
        value = exports[path]
        if not (inspect.isclass(value) and value.__module__.startswith(_OURS)):
            is_constant = path.rpartition(".")[0] in PLUGIN_MODULES and not callable(value)
            facts[path] = "" if is_constant else _described(value)
        elif (home := homes.setdefault(value, path)) != path:
            facts[path] = f"is {home}"
        else:
            facts |= _class_facts(path, value)
    for kind, path in homes.items():
        for base in kind.__mro__[1:]:
            if base in homes or base is Exception:
                facts[f"{path} derives from {homes.get(base, 'Exception')}"] = ""
    _keep_only_listed_members(facts)
    facts |= {f"hook {name}": _signature(hook) for name, hook in vars(hookspecs).items() if name.startswith("despina_")}
    return {f"python {name}": details for name, details in facts.items()}


def _keep_only_listed_members(facts):
    """Apply the table of classes that are public in part, so that the snapshot promises what the manual does."""
    page = (ROOT / "docs/reference/api.md").read_text(encoding="utf-8")
    for path, constructor, members in re.findall(
        r"^\| `(despina\.[\w.]+)(\(\.\.\.\))?` \| (.*) \|$", page, re.MULTILINE
    ):
        listed = {path, *(f"{path}.{name}" for name in re.findall(r"`(\w+)`", members))}
        assert listed <= facts.keys(), f"api.md lists {sorted(listed - facts.keys())}, which do not exist"
        for name in [name for name in facts if name.startswith((f"{path}.", f"{path} ")) and name not in listed]:
            del facts[name]
        if not constructor:
            facts[path] = "class"


def _class_facts(path, kind):
    if issubclass(kind, enum.Enum):
        return {path: "enum"} | {f"{path}.{member.name}": f"= {member.value!r}" for member in kind}
    own = inspect.isfunction(kind.__init__) and kind.__init__.__module__.startswith(_OURS)
    built = (own or dataclasses.is_dataclass(kind)) and kind.__name__ not in HANDED_OUT
    facts = {path: _signature(kind.__init__, bound=True) if built else "class"}
    if inspect.isabstract(kind):
        # On one line, since one more of these breaks every subclass.
        facts[f"{path} leaves to subclasses"] = ", ".join(sorted(kind.__abstractmethods__))
    for base in reversed(kind.__mro__):
        if base.__module__.startswith(_OURS):
            facts |= {f"{path}.{name}": details for name, details in _members(base) if _is_public(name)}
    return facts


def _is_public(name):
    return name in _PROTOCOLS or not name.startswith(("_", *_PYTEST))


def _members(kind):
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr, "attribute"
    yield from ((name, "attribute") for name in inspect.get_annotations(kind))
    for name, value in vars(kind).items():
        if isinstance(value, (classmethod, staticmethod)):
            yield name, _signature(value.__func__, bound=isinstance(value, classmethod))
        elif inspect.isfunction(value):
            yield name, _signature(value, bound=True)
        elif not dataclasses.is_dataclass(kind):
            yield name, _described(value) or "attribute"
        else:
            yield name, "attribute"


def _described(value):
    if inspect.isfunction(value):
        return _signature(value)
    return f"= {value!r}" if type(value) in (bool, int, str) else ""


class _Shown(str):
    __repr__ = str.__str__


def _signature(function, bound=False):
    def plain(argument):
        default = argument.default
        if default is not argument.empty and type(default) not in (bool, int, float, str, type(None)) and default != ():
            default = _Shown("...")
        return argument.replace(annotation=argument.empty, default=default)

    arguments = list(inspect.signature(function).parameters.values())[bound:]
    shown = str(inspect.Signature([plain(each) for each in arguments if not each.name.startswith("_")]))
    return "async " * inspect.iscoroutinefunction(function) + shown
