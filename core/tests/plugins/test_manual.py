"""docs/extending/plugins.md is whole and its programs run, and no hook is without a user."""

import ast
import inspect
import pkgutil
import re
import sys
import types
from pathlib import Path

import httpx
import numpy as np
import pytest

import despina
import despina.plugins
from despina.discovery.manager import BUILT_IN
from despina.server import hookspecs
from despina.server.plugins import load_plugins

ROOT = Path(__file__).parents[3]
PAGE = (ROOT / "docs/extending/plugins.md").read_text(encoding="utf-8")
SECTIONS = dict(re.findall(r"^##+ ([^\n]+)\n(.*?)(?=^##|\Z)", PAGE, re.DOTALL | re.MULTILINE))
HOOKS = {name: hook for name, hook in vars(hookspecs).items() if name.startswith("despina_")}
FAHRENHEIT = ROOT / "examples/models/fahrenheit"


def first_column(section):
    return set(re.findall(r"^\| `([\w.]+)` \|", SECTIONS[section], re.MULTILINE))


def programs(section):
    return re.findall(r"```python\n(.*?)```", SECTIONS[section], re.DOTALL)


def module_of(name, source):
    module = types.ModuleType(name)
    exec(source, vars(module))
    return module


def test_each_hook_has_a_section_that_gives_its_arguments():
    assert {title for title in SECTIONS if title.startswith("despina_")} == set(HOOKS)
    for name, hook in HOOKS.items():
        assert f"`{name}({', '.join(inspect.signature(hook).parameters)})`" in SECTIONS[name]


def test_each_hook_has_a_user():
    used = set()
    for folder in ("core/src/despina/builtin", "backends/*/src", "extensions/*/src", "examples/plugin/src"):
        for file in ROOT.glob(f"{folder}/**/*.py"):
            if b"@hookimpl" in (source := file.read_bytes()):
                for node in ast.walk(ast.parse(source)):
                    if any(ast.unparse(each).startswith("hookimpl") for each in getattr(node, "decorator_list", ())):
                        used.add(node.name)
    assert HOOKS.keys() - used == set()


def test_each_built_in_has_a_row():
    names = {plugin.name for plugin in load_plugins().plugins if plugin.origin == BUILT_IN}
    assert first_column("The built-in plugins") == names


def test_each_public_module_has_a_row():
    names = {module.name for module in pkgutil.iter_modules(despina.plugins.__path__, "despina.plugins.")}
    assert first_column("The public modules") == {"despina.plugins", "despina.backend.cuda", *names}


def test_the_first_plugin_refuses_a_long_request(monkeypatch, capsys):
    plugin, program = programs("A first plugin")
    monkeypatch.setitem(sys.modules, "row_limit", module_of("row_limit", plugin))
    monkeypatch.chdir(ROOT)
    module_of("program", program)
    assert capsys.readouterr().out == program.rpartition("# ")[2]


def test_the_examples_of_single_hooks_work():
    examples = {name: module_of(name, program) for name in HOOKS for program in programs(name)}
    with pytest.raises(despina.Error, match="needs the tag 'team'"):
        despina.Server(FAHRENHEIT, plugins=[examples.pop("despina_check_config")]).start()
    with despina.Server(FAHRENHEIT, plugins=examples.values(), http_port=0, metrics_port=0) as server:

        def get(port, path):
            return httpx.get(f"http://{server.addresses[port]}{path}", trust_env=False, timeout=60)

        assert server.infer("to_fahrenheit", {"celsius": np.float32([[100]])})["fahrenheit"].item() == 212
        assert get("http", "/v2/models/fahrenheit/backend").json() == {"backend": "onnxruntime"}
        assert "\npython_threads " in get("metrics", "/metrics").text
