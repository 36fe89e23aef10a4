"""A Java client, generated from our .proto files as docs/from-triton/migrating.md says, calls the real server."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support.programs import install_from_debian
from support.protocol_models import COUNT, ECHO

from despina.testing import ServerProcess, write_model

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
PROGRAMS = ("java", "javac", "protoc", "grpc_java_plugin")
JARS = [
    Path(f"/usr/share/java/{name}.jar")
    for name in (
        *(f"grpc-{part}" for part in ("api", "context", "core", "netty", "protobuf", "protobuf-lite", "stub")),
        *(f"netty-{part}" for part in ("buffer", "codec", "codec-http", "codec-http2", "common", "handler")),
        *("netty-resolver", "netty-transport", "geronimo-annotation-1.3-spec", "guava", "perfmark-api", "protobuf"),
    )
]
PACKAGES = (
    *("default-jdk-headless", "protobuf-compiler", "protobuf-compiler-grpc-java-plugin", "libgrpc-java"),
    *("libgeronimo-annotation-1.3-spec-java", "libguava-java", "libnetty-java", "libperfmark-java", "libprotobuf-java"),
)
TENSORS = 'input {{ name: "{}" data_type: {type} dims: -1 }} output {{ name: "{}" data_type: {type} dims: -1 }}'
# These start faster, and the programs are short.
QUICK_JVM = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC")


def missing():
    return [name for name in PROGRAMS if not shutil.which(name)] + [str(jar) for jar in JARS if not jar.exists()]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=400, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def classpath(tmp_path_factory):
    log = install_from_debian(*PACKAGES) if missing() else ""
    assert not missing(), f"run: apt install {' '.join(PACKAGES)}\n{log}"
    folder = tmp_path_factory.mktemp("java")
    (folder / "core").symlink_to(ROOT / "core")
    (folder / "generated").mkdir()
    page = (ROOT / "docs/from-triton/migrating.md").read_text()
    run("sh", "-c", re.search(r"```sh\n(protoc [^`]*)```", page)[1], cwd=folder)
    path = os.pathsep.join(map(str, [folder / "classes", *JARS]))
    sources = [HERE / "Client.java", *(folder / "generated").rglob("*.java")]
    run("javac", *(f"-J{flag}" for flag in QUICK_JVM), "-proc:none", "-cp", path, "-d", folder / "classes", *sources)
    return path


@pytest.mark.parametrize("transport", ["direct", "grpcio"])
def test_grpc_java(classpath, tmp_path, transport):
    write_model(tmp_path, "echo", TENSORS.format("x", "y", type="TYPE_FP32"), {"1/model.py": ECHO})
    decoupled = TENSORS.format("count", "number", type="TYPE_INT32") + " model_transaction_policy { decoupled: true }"
    write_model(tmp_path, "count", decoupled, {"1/model.py": COUNT})
    with ServerProcess(tmp_path, f"--grpc-transport={transport}") as server:
        assert run("java", *QUICK_JVM, "-cp", classpath, "Client", server.grpc) == "all answers were right\n"
    assert "Traceback" not in server.log
