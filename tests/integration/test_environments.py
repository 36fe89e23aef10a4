"""Models in Python environments of their own, which hold nothing of Despina."""

import io
import logging
import os
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import conda_pack
import numpy as np
import pytest
from support.control import write_adder
from support.programs import conda_environment
from support.python_models import DECOUPLED, TENSORS, infer, outputs, parameter, post, stream, tell, write_puppet

from despina.base.errors import Error
from despina.builtin.environments.environments import find_environment
from despina.testing import ServerProcess
from despina.testing.protocols import ask

FACTS = """
import importlib.metadata, importlib.util, sys
names = [each.name for each in importlib.metadata.distributions()]
found = [name for name in ('fastapi', 'msgspec', 'pytest') if importlib.util.find_spec(name)]
told = [sys.version[:4], np.__version__[0], found + [name for name in names if 'despina' in name]]
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    write_puppet(root, "plain")
    return root


@pytest.fixture(scope="module")
def server(repository, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    flags = ("--model-control-mode=explicit", "--load-model=plain", "--allow-requirements=true")
    with ServerProcess(repository, *flags, env={"DESPINA_CACHE": str(cache)}) as server:
        yield server
    shutil.rmtree(cache)


@pytest.fixture(scope="module")
def archive(repository):
    file = repository / "packed/python310.tar.gz"
    file.parent.mkdir()
    prefix = conda_environment("python=3.10", "numpy<2")
    conda_pack.pack(prefix=str(prefix), output=str(file), compress_level=1, ignore_missing_files=True)
    yield file
    file.unlink()


def load(server, repository, name, path=None, config=TENSORS, files=None):
    """Why the model does not load, or None."""
    write_puppet(
        repository, name, config + ("" if path is None else parameter("EXECUTION_ENV_PATH", path)), files=files
    )
    reply = post(server, f"repository/models/{name}/load")
    return None if reply.status_code == 200 else reply.json()["error"]


def wheel(version, name="greeting", code=None):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as members:
        members.writestr(f"{name}.py", f"VERSION = {code or version}")
        info = f"{name}-{version}.dist-info"
        members.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        members.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        members.writestr(f"{info}/RECORD", "")
    return content.getvalue()


def test_a_conda_pack_of_python_310_and_numpy_1(server, repository, archive):
    assert load(server, repository, "packed", "$$TRITON_MODEL_DIRECTORY/python310.tar.gz") is None
    assert tell(server, "packed", FACTS) == ["3.10", "1", []]
    large = np.arange(200_000, dtype=np.float32)
    assert np.array_equal(ask(server, "grpc", "packed", [({"X": large}, ())])[0]["Y"], large)
    code = "y = np.from_dlpack(asyncio.run(ask('plain', [3]).async_exec()).output_tensors()[0])"
    assert outputs(infer(server, "packed", packed=code, plain="y = x + 1")) == {"Y": [4]}
    assert "ZeroDivisionError" in infer(server, "packed", packed="1 / 0").json()["error"]
    infer(server, "packed", packed="os._exit(1)")
    assert tell(server, "packed", FACTS)[0] == "3.10"


def test_models_share_one_unpacked_archive_and_its_folder_works_too(server, repository, archive):
    assert load(server, repository, "again", archive) is None
    assert server.log.count("unpacking ") == 1
    folder = tell(server, "again", "told = os.environ['CONDA_PREFIX']")
    assert load(server, repository, "unpacked", folder, DECOUPLED) is None
    code = "import sys; send(sys.version_info[:2]); finish()"
    assert stream(server, "unpacked", [1], unpacked=code) == [[[3, 10], None]]


def test_a_venv_needs_only_numpy(server, repository, tmp_path):
    venv.create(tmp_path, symlinks=True)
    assert "it needs numpy" in load(server, repository, "virtual", tmp_path)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    for part in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / part.name).symlink_to(part)
    assert load(server, repository, "virtual", tmp_path) is None
    assert tell(server, "virtual", FACTS) == [sys.version[:4], np.__version__[0], []]
    assert tell(server, "virtual", "import shutil; told = shutil.which('python')") == f"{tmp_path}/bin/python"


def test_requirements_are_installed_once_however_the_file_was_saved(server, repository):
    line = "./greeting-1-py3-none-any.whl"
    files = {line: wheel(1), "requirements.txt": line}
    assert load(server, repository, "required", files=files) is None
    assert tell(server, "required", "import greeting; told = greeting.VERSION") == 1
    assert tell(server, "required", FACTS)[2] == []
    for encoding in ("utf-8-sig", "utf-16", "cp1252"):
        saved = f"# café\r\n\r\n  {line}  # pinned\r\n".encode(encoding)
        assert load(server, repository, "required", files={"requirements.txt": saved}) is None
    assert server.log.count("installing ") == 1
    error = load(server, repository, "required", files={"requirements.txt": "./missing-1-py3-none-any.whl"})
    assert "uv failed" in error
    assert "missing-1-py3-none-any.whl" in error
    assert outputs(infer(server, "required")) == {"Y": [1]}


def test_without_the_plugin_a_model_with_an_environment_is_refused(tmp_path):
    write_puppet(tmp_path, "plain")
    with ServerProcess(tmp_path, "--disable-plugin=environments", "--model-control-mode=explicit") as server:
        error = load(server, tmp_path, "own", sys.prefix)
        assert "config.pbtxt:4: EXECUTION_ENV_PATH cannot be used" in error
        assert "disabled plugins: environments" in error
        assert load(server, tmp_path, "plain") is None


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds requirements offline, with an empty `numpy` on offer, and returns the version of `greeting`."""
    for name in [name for name in os.environ if name.startswith(("PIP_", "UV_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path / "the cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    # The project that a model lies in has no say.
    (tmp_path / "uv.toml").write_text('required-version = "==0.0.1"')
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    (tmp_path / "pip.conf").touch()
    for index, name, version in (("one", "greeting", 1), ("two", "greeting", 2), ("wheels", "numpy", 2)):
        (folder := tmp_path / index / name).mkdir(parents=True)
        (folder / (file := f"{name}-{version}-py3-none-any.whl")).write_bytes(wheel(version, name))
        (folder / "index.html").write_text(f'<a href="{file}">{file}</a>')
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path / "wheels/numpy"))
    (model := tmp_path / "the model").mkdir()

    def build(requirements):
        (model / "requirements.txt").write_text(requirements)
        environment = find_environment({}, model, model / "1", allow_requirements=True, numpy="2")
        return int(subprocess.check_output([environment.python, "-c", "import greeting; print(greeting.VERSION)"]))

    return build


def test_packages_come_from_where_pip_would_get_them(build, tmp_path, monkeypatch):
    one, two = (tmp_path / "one").as_uri(), (tmp_path / "two").as_uri()
    (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {one}")
    assert build("greeting") == 1
    assert build(f"--index-url {two}\ngreeting") == 2
    monkeypatch.setenv("PIP_INDEX_URL", two)
    assert build("greeting>0") == 2
    monkeypatch.setenv("PIP_EXTRA_INDEX_URL", one)
    assert build("greeting>=0") == 2
    (tmp_path / "the model/pins.txt").write_text("greeting==1")
    assert build("-c pins.txt\ngreeting") == 1
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    with pytest.raises(Error, match=r"(?s)uv failed.*greeting"):
        build("greeting<9")


def test_a_local_project_is_built_again_when_its_code_changes(build, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    (project := tmp_path / "the model/project").mkdir()
    (project / "pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "b"\nbackend-path = ["."]')
    (project / "b.py").write_text(
        "import shutil\ndef build_wheel(folder, *_, **__):\n"
        "    shutil.copy('content', f'{folder}/greeting-1-py3-none-any.whl')\n"
        "    return 'greeting-1-py3-none-any.whl'"
    )
    for code in (5, 6):
        (project / "content").write_bytes(wheel(1, code=code))
        assert build("./project") == code


def test_so_is_a_wheel_that_a_file_url_names(build, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    file = tmp_path / "the model/greeting-1-py3-none-any.whl"
    for code in (5, 6):
        file.write_bytes(wheel(1, code=code))
        assert build(f"greeting @ {file.as_uri()}") == code


def find(folder, **parameters):
    return find_environment(parameters, folder, folder / "1", allow_requirements=False)


def test_requirements_are_left_alone_unless_the_operator_allows_them(tmp_path, caplog):
    (tmp_path / "requirements.txt").write_text("numpy")
    with caplog.at_level(logging.INFO):
        assert find(tmp_path) is None
    assert "--allow-requirements" in caplog.text


def member(name, kind=tarfile.REGTYPE, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@pytest.mark.parametrize(
    "members",
    [
        lambda outside: [member(f"../../../../{outside.name}/kept")],
        lambda outside: [member(f"{outside}/kept")],
        lambda outside: [member("way", tarfile.SYMTYPE, str(outside)), member("way/kept")],
        lambda outside: [member("way", tarfile.SYMTYPE, f"{outside}/kept"), member("way")],
        lambda outside: [member("way", tarfile.LNKTYPE, f"{outside}/kept"), member("way")],
        lambda outside: [member("pipe", tarfile.FIFOTYPE)],
    ],
    ids=["parent", "absolute", "linked-folder", "linked-file", "hard-link", "pipe"],
)
def test_members_of_an_archive_stay_inside_its_folder(tmp_path, monkeypatch, members):
    monkeypatch.setenv("DESPINA_CACHE", str(tmp_path / "cache"))
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("as it was")
    with tarfile.open(tmp_path / "env.tar", "w") as file:
        for info in members(outside):
            file.addfile(info)
    with pytest.raises(Error, match="leads out of the environment's folder"):
        find(tmp_path, EXECUTION_ENV_PATH=str(tmp_path / "env.tar"))
    assert [path.read_text() for path in outside.iterdir()] == ["as it was"]
    assert not [path for path in (tmp_path / "cache/environments/v1").iterdir() if path.is_dir()]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("$$TRITON_MODEL_DIRECTORY/absent.tar.gz", "neither an archive nor a folder"),
        ("$$TRITON_MODEL_DIRECTORY/1", "no working bin/python"),
        ("$$TRITON_MODEL_DIRECTORY/1/model.py", "not a complete tar archive"),
    ],
)
def test_a_wrong_path_names_its_line_and_the_cause(server, repository, path, message):
    error = load(server, repository, "wrong", path)
    assert "config.pbtxt:4: " in error
    assert message in error


def test_a_backend_does_not_warn_of_the_parameter_that_names_its_environment(tmp_path):
    write_adder(tmp_path, "adder", 1, config=parameter("EXECUTION_ENV_PATH", sys.prefix) + parameter("stray", 1))
    with ServerProcess(tmp_path) as server:
        server.wait_for_log("'stray' means nothing")
    assert "EXECUTION_ENV_PATH" not in server.log
