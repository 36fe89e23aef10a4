"""Results replace the file that was named for them, and no other."""

import socket
import tempfile
from pathlib import Path

import pytest

from despina.base.text import read_text
from despina_tools.files import write_whole
from despina_tools.tune.editing import parse, set_field


def test_a_file_in_shared_memory_is_replaced_like_any_other():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for text in ("old", "new"):
            write_whole(Path(folder, "config.pbtxt"), text)
        assert Path(folder, "config.pbtxt").read_text() == "new"


@pytest.mark.parametrize(
    "arguments",
    [
        "perf -m m -u 127.0.0.1:PORT --input-data rows.csv -f ./rows.csv",
        "perf -m m -u 127.0.0.1:PORT -f out --json out",
        "compare 127.0.0.1:PORT 127.0.0.1:PORT --input-data m=rows.csv --json rows.csv",
        "tune m --latency-budget=1s --input-data rows.csv --report rows.csv",
        "tune m --latency-budget=1s --report models/m/config.pbtxt",
    ],
)
def test_a_result_may_not_replace_an_input_or_another_result(run, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    Path("models/m/1").mkdir(parents=True)
    Path("models/m/config.pbtxt").write_text('backend: "python"')
    Path("rows.csv").write_text("1,2,3")
    with socket.create_server(("127.0.0.1", 0)) as unused:
        result = run(*arguments.replace("PORT", str(unused.getsockname()[1])).split())
    assert result.status == 1 and "also uses it for something else" in result.err


def test_an_edited_config_keeps_comments_that_are_not_utf8(tmp_path):
    comment = "# кошка\n".encode("cp1251")
    (path := tmp_path / "config.pbtxt").write_bytes(comment + b"max_batch_size: 4\n")
    text = set_field(read_text(path, comments=True), ["max_batch_size"], "8")
    assert parse(text)["max_batch_size"] == 8
    write_whole(path, text)
    assert path.read_bytes() == comment + b"max_batch_size: 8\n"
