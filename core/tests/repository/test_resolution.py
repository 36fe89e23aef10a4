from pathlib import Path

import pytest

from despina.base.errors import Error
from despina.config import normalise
from despina.discovery.backends import Backends
from despina.plugins import BackendSpec
from despina.repository import ModelSource, resolve
from despina.repository.scanning import models_at

# Invented, since the core must know no backend by name.
SPECS = [
    BackendSpec("compiler", "a:A", filenames=("model.ir", "model.graph")),
    BackendSpec("graph", "a:A", platforms=("graph_frozen", "graph_live"), filenames=("model.graph", "model.code")),
    BackendSpec("code", "a:A", filenames=("model.code",), script="model.code"),
    BackendSpec("remote", "a:A"),
]
MODEL = ModelSource("m", Path("m"), Path())


def resolved(config, source=MODEL, auto_complete=True, **options):
    backends = Backends(broken={"shaky": "it raised"})
    for spec in SPECS:
        backends.add(spec, "package")
    folder, config = source.versions()[1], normalise(config)
    return resolve(
        source, config, folder, backends, backend_directory=Path("b"), auto_complete=auto_complete, **options
    )


@pytest.mark.parametrize(
    ("files", "config", "expected"),
    [
        (["model.graph"], {}, ("graph", "graph_frozen", "model.graph")),
        (["model.code"], {}, ("code", "", "model.code")),
        (["model.code", "model.graph"], {}, ("graph", "graph_frozen", "model.graph")),
        (["model.code", "model.ir"], {}, ("code", "", "model.code")),
        (["model.graph/weights"], {"platform": "graph_live"}, ("graph", "graph_live", "model.graph")),
        (["model.graph"], {"backend": "compiler"}, ("compiler", "", "model.graph")),
        (["model.code"], {"backend": "code", "platform": "label"}, ("code", "label", "model.code")),
        (["model.code"], {"platform": "code"}, ("code", "code", "model.code")),
        (["a/b.graph", "model.ir"], {"default_model_filename": "a/b.graph"}, ("graph", "graph_frozen", "a/b.graph")),
        (
            ["model.graph", "model.code"],
            {"backend": "graph", "runtime": "model.code"},
            ("graph", "graph_frozen", "model.code"),
        ),
    ],
)
def test_the_backend_and_its_file(lay_out, files, config, expected):
    lay_out(*(f"m/1/{name}" for name in files))
    found = resolved(config)
    assert tuple(found.config[field] for field in ("backend", "platform", "default_model_filename")) == expected
    assert (found.config["name"], found.spec.name, found.file) == ("m", expected[0], Path("m/1", expected[2]))


def test_a_bare_file_goes_by_its_suffix(lay_out):
    lay_out("d/net.GRAPH", "d/model.ir", "d/net.zip")
    found = resolved({}, models_at(Path("d/net.GRAPH"), shorthand=True)[0])
    assert (found.spec.name, found.file) == ("graph", Path("d/net.GRAPH"))
    with pytest.raises(Error, match=r"no installed backend reads files like 'net\.zip'"):
        resolved({}, models_at(Path("d/net.zip"), shorthand=True)[0])


def test_a_models_name_may_give_a_backend_that_needs_no_file(lay_out):
    lay_out("m.remote/1/")
    found = resolved({}, ModelSource("m.remote", Path("m.remote"), Path()))
    assert (found.spec.name, found.file) == ("remote", Path("m.remote/1"))


def test_a_compute_capability_has_its_own_file(lay_out):
    lay_out("m/1/model.graph", "m/1/fast.graph")
    config = {"cc_model_filenames": {"9.0": "fast.graph"}}
    assert resolved(config, compute_capability="9.0").file.name == "fast.graph"
    assert resolved(config, compute_capability="8.0").file.name == "model.graph"


@pytest.mark.parametrize("script", ["b/custom/model.code", "m/model.code", "m/1/model.code"])
def test_a_script_may_be_a_backend(lay_out, script):
    lay_out("m/1/", "b/custom/model.code", script)
    found = resolved({"backend": "custom"})
    assert (found.spec.name, found.config["backend"], found.file) == ("code", "custom", Path(script))


def test_an_ensemble_has_no_backend(lay_out):
    lay_out("m/1/")
    found = resolved({"ensemble_scheduling": {}}, auto_complete=False)
    assert (found.spec, found.config["platform"], found.config["backend"]) == (None, "ensemble", "")


@pytest.mark.parametrize(
    ("file", "config", "field", "message"),
    [
        ("model.graph", {"name": "other"}, "name", "name is 'other' but the model's folder is 'm'"),
        ("model.graph", {"backend": "${backend}"}, "backend", "placeholder that was never filled in"),
        ("model.graph", {"backend": "graf"}, "backend", "did you mean 'graph'?"),
        ("model.graph", {"backend": "absent"}, "backend", "nor is there a script at b/absent/model.code"),
        ("model.graph", {"backend": "shaky"}, "backend", "cannot be used: it raised"),
        ("model.code", {"backend": "../m/1"}, "backend", "must be a name, not a path"),
        ("model.graph", {"platform": "graph_frozn"}, "platform", "did you mean 'graph_frozen'?"),
        ("model.graph", {"platform": "absent_xyz"}, "platform", "backend 'absent' is not installed"),
        ("model.graph", {"backend": "graph", "platform": "other"}, "platform", "contradicts backend 'graph'"),
        ("model.graph", {"backend": "graph", "platform": "ensemble"}, "backend", "an ensemble has no backend"),
        ("model.graph", {"default_model_filename": "../1/model.graph"}, "default_model_filename", "must be relative"),
        ("model.graph", {"default_model_filename": "a.graph"}, "default_model_filename", "rename model.graph to a."),
        ("net.graph", {}, None, 'rename net.graph to model.graph, or set default_model_filename: "net.graph"'),
        ("net.zip", {}, None, "install the backend that reads it"),
        ("net.zip", {"backend": "code"}, None, "m/1 holds net.zip, but backend 'code' needs model.code"),
        ("../model.ir", {"backend": "compiler"}, None, "move m/model.ir into it"),
    ],
)
def test_a_fault_gets_one_sentence(lay_out, file, config, field, message):
    lay_out("m/1/", f"m/1/{file}")
    with pytest.raises(Error) as caught:
        resolved(config)
    assert message in caught.value.message
    assert getattr(caught.value, "field", None) == field


def test_without_auto_complete_the_config_must_choose(lay_out):
    lay_out("m/1/model.graph")
    assert resolved({"platform": "graph_live"}, auto_complete=False).spec.name == "graph"
    with pytest.raises(Error, match="auto-complete is off"):
        resolved({}, auto_complete=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Path.touch, "is empty"),
        (lambda path: path.write_text("version https://git-lfs.example/v1\n"), "is a Git LFS pointer"),
        (lambda path: path.symlink_to("gone"), "is a broken link"),
    ],
)
def test_a_stand_in_for_weights_is_named(lay_out, make, message):
    lay_out("m/1/")
    make(Path("m/1/model.graph"))
    with pytest.raises(Error, match=message):
        resolved({})
