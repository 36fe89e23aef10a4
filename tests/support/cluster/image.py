"""Builds deploy/Dockerfile with no Docker and no image registry, and runs the result as a container engine would.

Run this module to build, as root and with the network. A minimal Debian stands in for the Dockerfile's base images.
"""

import hashlib
import json
import os
import shlex
import shutil
import signal
import ssl
import subprocess
import sys
from pathlib import Path

import psutil
from support.cluster.network import exposure
from support.cluster.tools import tool
from support.programs import install_from_debian

from benchmarks.baseline import cache_folder
from despina.testing import ServerProcess

ROOT = Path(__file__).parents[3]
HOME = cache_folder() / "image"
BUILT = HOME / "built.json"
SUITE = "bookworm"
BASE = "localhost/base"


def copy_context(folder):
    """What the ignore file lets into a build."""
    rules = (ROOT / "deploy/Dockerfile.dockerignore").read_text().split()
    ignore = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    (folder / "deploy").mkdir(parents=True)
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder / name)
    return folder


def _digest(context):
    digest = hashlib.sha256((ROOT / "deploy/Dockerfile").read_bytes())
    for file in sorted(filter(Path.is_file, context.rglob("*"))):
        digest.update(bytes(file) + file.read_bytes())
    return digest.hexdigest()


def _buildah(*arguments, show=False):
    command = ["buildah", "--storage-driver=vfs", f"--root={HOME}/storage", f"--runroot={HOME}/run", *arguments]
    return (
        subprocess.run(command, check=True, text=True, stdout=None if show else subprocess.PIPE).stdout or ""
    ).strip()


def _import_base():
    archive = HOME / f"{SUITE}.tar"
    if not archive.exists():
        subprocess.run(["mmdebstrap", "--quiet", "--variant=minbase", SUITE, draft := HOME / "draft.tar"], check=True)
        draft.rename(archive)
    container = _buildah("from", "scratch")
    _buildah("add", "--quiet", container, archive, "/")
    # pip in the build reaches its index as pip here does.
    _buildah(
        "copy", "--quiet", container, os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile, "/ca.pem"
    )
    variables = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "PIP_CERT": "/ca.pem"}
    variables |= {name: os.environ[name] for name in ("PIP_INDEX_URL", "PIP_DEFAULT_TIMEOUT") if name in os.environ}
    _buildah("config", *(f"--env={name}={value}" for name, value in variables.items()), container)
    _buildah("commit", "--quiet", "--rm", container, BASE)


def build():
    """Does nothing if the sources are those of the last build."""
    if os.geteuid():
        sys.exit("it takes root to build the image, and to run it as its own user")
    if not (shutil.which("buildah") and shutil.which("mmdebstrap")):
        install_from_debian("buildah", "mmdebstrap")
    shutil.rmtree(HOME / "context", ignore_errors=True)
    digest = _digest(context := copy_context(HOME / "context"))
    if BUILT.exists() and json.loads(BUILT.read_text())["digest"] == digest:
        return
    BUILT.unlink(missing_ok=True)
    for folder in ("storage", "run"):
        shutil.rmtree(HOME / folder, ignore_errors=True)
    _import_base()
    bases = (f"--build-arg={name}_BASE={BASE}" for name in ("CPU", "CUDA"))
    options = ("--isolation=chroot", "--pull-never", "--skip-unused-stages=false", "--tag=despina")
    _buildah("build", *options, *bases, f"--file={ROOT}/deploy/Dockerfile", context, show=True)
    config = json.loads(_buildah("inspect", "--type=image", "despina"))["OCIv1"]["config"]
    root = _buildah("mount", _buildah("from", "--pull-never", "despina"))
    BUILT.write_text(json.dumps({"digest": digest, "config": config, "root": root}))


def built():
    """The image's `config`, and the folder that is its `root`."""
    assert BUILT.exists(), "the image has not been built; run `make test-image`"
    return json.loads(BUILT.read_text())


class Container(ServerProcess):
    """The image's entry point with these arguments, as its user and as process 1, on a read-only root.

    It has a /tmp and a /dev/shm of its own, and `mounts` maps paths to folders, which are read-only. It shares the
    test's network, on all of whose interfaces it listens.
    """

    def __init__(self, *arguments, mounts, env=None):
        assert not exposure(), f"{exposure()}; run `make test-image`"
        super().__init__("")
        image = built()
        config, root = image["config"], image["root"]
        steps = []
        for path in mounts:
            Path(root + path).mkdir(parents=True, exist_ok=True)
        for path, folder in {"": root, **mounts}.items():
            steps += [["mount", "--bind", folder, root + path], ["mount", "-o", "remount,bind,ro", root + path]]
        steps += [["mount", "-t", "proc", "proc", f"{root}/proc"], ["mount", "--bind", "/dev", f"{root}/dev"]]
        steps += [["mount", "-t", "tmpfs", "tmpfs", root + path] for path in ("/tmp", "/dev/shm")]
        variables = [*config["Env"], *(f"{name}={value}" for name, value in (env or {}).items())]
        enter = ["chroot", f"--userspec={config['User']}", "--groups=", root, "env", "-i", "-C", config["WorkingDir"]]
        steps.append(["exec", *enter, *variables, *config["Entrypoint"], *(arguments or config.get("Cmd") or ())])
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        self._arguments = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script]

    def stop(self, signal_number=signal.SIGTERM, timeout=60):
        """`unshare` passes no signal on, so it goes to process 1."""
        if self.process.poll() is None:
            for first in psutil.Process(self.process.pid).children():
                first.send_signal(signal_number)
        try:
            return self.process.wait(timeout)
        finally:
            self.process.kill()


if __name__ == "__main__":
    tool("helm")
    build()
