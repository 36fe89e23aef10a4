"""Unpacks into a folder the Python files of the newest vLLM that pyproject.toml allows, from the official wheel.

That build cannot generate without a GPU, but it can be imported and type-checked.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import tomllib

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
(requirement,) = project["optional-dependencies"]["runtime"]
(newest,) = re.findall(r"<=([0-9.]+)", requirement)

folder = Path(sys.argv[1])
shutil.rmtree(folder, ignore_errors=True)
with tempfile.TemporaryDirectory() as downloads:
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    subprocess.run(
        [*download, "--platform=manylinux_2_28_x86_64", f"--dest={downloads}", f"vllm=={newest}"], check=True
    )
    (file,) = Path(downloads).iterdir()
    with zipfile.ZipFile(file) as wheel:
        wanted = (".py", ".pyi", "py.typed", "/METADATA")
        wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(wanted)])
