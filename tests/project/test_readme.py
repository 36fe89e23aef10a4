"""The examples of the README and of the first pages of the manual give the answers that are printed under them."""

import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import soundfile

from despina.testing import ServerProcess

ROOT = Path(__file__).parents[2]
README = (ROOT / "README.md").read_text(encoding="utf-8")
CONFIGS = (ROOT / "docs/serving/configs.md").read_text(encoding="utf-8")

FUNCTIONS = (ROOT / "docs/serving/functions.md").read_text(encoding="utf-8")
HUGGING_FACE = (ROOT / "docs/serving/huggingface.md").read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.replace("\\\n", " "), re.DOTALL)


def check_answer(block, server):
    """In the answer that a page prints, `...` stands for any text."""
    ((command, printed),) = re.findall(r"^(curl .*)\n# (.*)", block, re.MULTILINE)
    answer = subprocess.check_output(shlex.split(command.replace("localhost:8000", server.http)), text=True)
    assert re.fullmatch(".*".join(map(re.escape, printed.split("..."))), answer), answer


@pytest.fixture
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples/models/fahrenheit", tmp_path / "examples/models/fahrenheit")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_first_request_is_the_one_that_make_run_suggests():
    """test_examples.py sends that one."""
    assert re.search(r"curl .*", blocks(README, "sh")[0])[0] in (ROOT / "examples/prepare.py").read_text()


@pytest.mark.parametrize("block", blocks(README, "sh")[1:], ids=["hub", "function", "repository"])
def test_an_example_of_the_readme(folder, block):
    (folder / "app.py").write_text(*blocks(README, "python"))
    preparation, served = re.match(r"(.*)despina serve (\S+)\n", block, re.DOTALL).groups()
    subprocess.run(preparation, shell=True, check=True)
    with ServerProcess(served) as server:
        check_answer(block, server)


def test_the_whole_config(folder):
    model = shutil.copytree(folder / "examples/models/fahrenheit", folder / "models/fahrenheit")
    (model / "config.pbtxt").write_text(blocks(CONFIGS, "protobuf")[0])
    with ServerProcess("models") as server:
        check_answer(*blocks(CONFIGS, "sh"), server)


def test_the_first_function_of_the_manual(folder):
    (folder / "app.py").write_text(blocks(FUNCTIONS, "python")[0])
    block = blocks(FUNCTIONS, "sh")[0]
    with ServerProcess(*re.search(r"despina serve (.*)", block)[1].split()) as server:
        check_answer(block, server)


def test_the_first_hub_models_of_the_manual(folder):
    soundfile.write("talk.mp3", *soundfile.read(ROOT / "backends/huggingface/tests/data/speech.ogg"))
    serving, asking = blocks(HUGGING_FACE, "sh")[:2]
    with ServerProcess(*re.search(r"despina serve (.*)", serving)[1].split()) as server:
        for block in asking.replace("\ncurl", "\n\ncurl").split("\n\n"):
            check_answer(block, server)
