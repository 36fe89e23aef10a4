"""Repositories as people keep them, through one `despina serve` in poll mode and one `despina check`."""

import itertools
import json
import os
import subprocess
import sys
import time
import unicodedata
from types import SimpleNamespace

import pytest
from integration.files.samples import link_to_blobs, litter, pointer, project, samples
from support.control import PYTHON, TENSORS, Control, adder, chain, error, ok, script, write_adder
from support.loader import parameters

from despina.testing import ServerProcess, write_model

KINDS = ("onnx", "external", "openvino", "torchscript", "module", "forest", "pipeline", "encoder", "script")
LEVELS = ("repository", "model", "version")
ENCODINGS = ("utf-8-sig", "utf-16")
LABELS = "café crème\r\n"
LABELLED = 'max_batch_size: 4 output { name: "y" data_type: TYPE_FP32 dims: 1 label_filename: "étiquettes 1.txt" }'
WARM = 'model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 %s } } }'
# Root writes anywhere, unless it gives up the capability to.
UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override") * (os.geteuid() == 0)
DESPINA = (*UNPRIVILEGED, sys.executable, "-m", "despina")


def decomposed(text):
    return unicodedata.normalize("NFD", text)


def write_untidy(root, models):
    """Accents and spaces in every name, litter in every folder, and text as Windows saves it."""
    for kind, (config, files, _) in models.items():
        text = f'# Modèle\nname: "modèle {kind}"\n{config}'.replace("\n", "\r\n").encode("utf-16")
        scripts = {name: files[name].replace("\n", "\r\n").encode("utf-8-sig") for name in files if ".py" in name}
        write_model(root, f"modèle {kind}", None, {**files, **scripts, "config.pbtxt": text})
    for encoding in ENCODINGS:
        texts = {"config.pbtxt": LABELLED + "\r\n", "étiquettes 1.txt": LABELS}
        texts["rollout.json"] = '{"format": 1,\r\n "live": 1}\r\n'
        files = {name: text.encode(encoding) for name, text in texts.items()}
        write_model(root, encoding, None, {**files, "1/model.onnx": adder(1), "2/model.onnx": adder(2)})
    write_model(root, "chaîne", chain("modèle onnx", "modèle script"), {})
    litter(root)


def write_volumes(root, models):
    """A volume for the whole repository, for a model's folder, and for a version's."""
    draft = root / "draft"
    for kind, (config, files, _) in models.items():
        write_model(draft / "all", f"repository {kind}", config, files)
        project(root / "parts" / f"model {kind}", write_model(draft, "one", config, files))
        folder = root / "parts" / f"version {kind}"
        project(folder / "1", write_model(draft, "one", None, files) / "1")
        (folder / "config.pbtxt").write_text(config)
    project(root / "whole", draft / "all")


def write_faulty(root, models):
    """Returns the words that each model's fault must have."""
    faults = {}
    for kind, (config, files, weights) in models.items():
        write_model(root, f"pointer {kind}", config, {**files, weights: pointer(files[weights])})
        faults[f"pointer {kind}"] = f"{weights} is a Git LFS pointer"
        link = write_model(root, f"link {kind}", config, files) / weights
        link.unlink()
        link.symlink_to("../../blobs/gone")
        faults[f"link {kind}"] = f"{weights} is a broken link"
    onnx, stand_in = models["onnx"].files, pointer(b"")
    large = {**models["external"].files, models["external"].weights: stand_in}
    environment = parameters(EXECUTION_ENV_PATH="$$TRITON_MODEL_DIRECTORY/env.tar.gz")
    others = {
        "warm-up": (TENSORS + WARM % 'input_data_file: "x"', {**onnx, "warmup/x": stand_in}),
        "environment": (PYTHON + environment, {"1/model.py": script(), "env.tar.gz": stand_in}),
        "labels": (LABELLED, {**onnx, "étiquettes 1.txt": stand_in}),
        "config": (stand_in, onnx),
        "folder": (TENSORS, {name.replace("1/", "1/model.onnx/"): content for name, content in large.items()}),
    }
    for name, (config, files) in others.items():
        write_model(root, f"pointer {name}", config, files)
        faults[f"pointer {name}"] = "is a Git LFS pointer"
    for kind, name in itertools.product(("script", "module"), ("1/model.py", "1/helper.py")):
        config, files, _ = models[kind]
        write_model(root, f"UTF-16 {kind} {name[2:-3]}", config, {**files, name: files[name].encode("utf-16")})
        faults[f"UTF-16 {kind} {name[2:-3]}"] = f"{name} holds NUL bytes, as UTF-16 does"
    write_model(root, decomposed("café"), 'name: "café"', onnx)
    write_model(root, "labels from macOS", LABELLED, {**onnx, decomposed("étiquettes 1.txt"): LABELS})
    return faults | dict.fromkeys((decomposed("café"), "labels from macOS"), "accents are encoded differently")


def set_modes(root, mask, bits):
    for path in [root, *root.rglob("*")]:
        path.chmod(path.stat().st_mode & mask | bits)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    root, models = tmp_path_factory.mktemp("kept") / "mes modèles (2)", samples(1)
    write_untidy(root / "untidy", models)
    write_volumes(root, models)
    faults = write_faulty(root / "faulty", models)
    for kind, (config, files, _) in models.items():
        link_to_blobs(write_model(root / "parts", f"blobs {kind}", config, files), root / "blobs")
        write_model(root / "locked", f"locked {kind}", config, files)
    write_model(root / "parts", "partly pulled", None, {**models["onnx"].files, "1/model.safetensors": pointer(b"")})
    (write_adder(root / "locked", "rolled", 1, 2) / "rollout.json").write_text('{"format": 1, "live": 1}')
    set_modes(root / "locked", 0o555, 0)
    flags = [f"--model-repository={root / name}" for name in ("whole", "parts", "locked", "faulty")]
    flags += ["--backend-config=allow-pickle=true", "--max-shared-workers=1"]
    flags += [f"--hosting={state} pipeline=thread" for state in ("modèle", *LEVELS, "blobs", "locked")]
    yield SimpleNamespace(root=root, faults=faults, paths=[str(root / "untidy"), *flags])
    set_modes(root / "locked", 0o777, 0o200)


@pytest.fixture(scope="module")
def control(kept):
    flags = ("--model-control-mode=poll", "--repository-poll-secs=1", "--exit-on-error=false")
    with ServerProcess(*kept.paths, *flags, command=DESPINA, env={"PYTHONDONTWRITEBYTECODE": ""}) as server:
        control = Control(server)
        with control.http:
            yield control


def answer(control, name):
    tensor = {"name": "input__0" if "forest" in name else "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}
    if "pipeline" in name:
        tensor["datatype"] = "FP64"
    if "encoder" in name:
        tensor |= {"name": "text", "datatype": "BYTES", "data": ["zero"]}
    reply = control.http.post(f"models/{name}/infer", json={"inputs": [tensor]})
    assert reply.is_success, control.reason(name)
    return reply.json()["outputs"][0]["data"][0]


def test_check_names_each_fault_and_no_other(kept):
    result = subprocess.run([*DESPINA, "check", *kept.paths, "--json"], capture_output=True, text=True)
    models = {model["name"]: model for model in json.loads(result.stdout)["models"]}
    faults = {name: model["faults"] for name, model in models.items() if model["faults"]}
    assert [(name, found) for name, found in faults.items() if name not in kept.faults] == []
    assert [(name, faults.get(name)) for name, words in kept.faults.items() if words not in str(faults.get(name))] == []
    assert "1/model.safetensors is a Git LFS pointer" in str(models["partly pulled"]["warnings"])
    assert result.returncode == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("state", ["modèle", *LEVELS, "blobs", "locked"])
def test_a_model_answers_as_a_clean_one_does(control, state, kind):
    assert answer(control, f"{state} {kind}") == 1


def test_litter_is_no_model(control):
    assert not [row for row in control.index() if row["name"].startswith((".", "_", "Thumbs"))]
    assert answer(control, "chaîne") == 2


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_files_in_any_usual_encoding(control, encoding):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1, 1], "data": [0]}]
    body = {"inputs": inputs, "outputs": [{"name": "y", "parameters": {"classification": 1}}]}
    reply = ok(control.http.post(f"models/{encoding}/infer", json=body)).json()
    assert reply["outputs"][0]["data"] == ["1.000000:0:café crème"]


def test_the_index_names_each_fault(control, kept):
    reasons = {row["name"]: row.get("reason", "") for row in control.index()}
    assert [(name, reasons[name]) for name, words in kept.faults.items() if words not in reasons[name]] == []


def test_a_pointer_that_nothing_reads_is_a_warning(control):
    assert answer(control, "partly pulled") == 1
    assert "model 'partly pulled' has loaded, but 1/model.safetensors is a Git LFS pointer" in control.server.log


def test_a_rollout_in_a_read_only_repository_says_how_to_go_on(control):
    message = error(control.rollout("rolled", "promote", version=2), 503)
    assert "rollout.json: Permission denied" in message and '"persist": false' in message
    assert answer(control, "rolled") == 1
    ok(control.rollout("rolled", "promote", version=2, persist=False))
    assert answer(control, "rolled") == 2


def test_a_volume_that_is_swapped_is_followed_with_no_failed_request(control, kept):
    names, deadline = {f"{level} {kind}" for level in LEVELS for kind in KINDS}, time.monotonic() + 400
    write_volumes(kept.root, samples(5))
    while names := {name for name in names if answer(control, name) != 5}:
        assert time.monotonic() < deadline, {name: control.reason(name) for name in names}
        time.sleep(0.2)


def test_serving_writes_no_bytecode_into_a_repository(control, kept):
    assert not [path for name in ("parts", "whole") for path in (kept.root / name).rglob("__pycache__")]
