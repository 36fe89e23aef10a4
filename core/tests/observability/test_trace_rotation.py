import json

from despina.builtin.tracing.file import TraceFile
from despina.builtin.tracing.trace import Trace


def trace(number):
    return Trace(number, None, (), "model", "1", "", "")


def ids(file):
    return [record["id"] for record in json.loads(file.read_text())]


def test_a_file_that_cannot_be_renamed_keeps_its_traces(tmp_path, caplog):
    (tmp_path / "trace.json.0").mkdir()
    sink = TraceFile(str(tmp_path / "trace.json"))
    sink.finish(trace(1))
    sink.rotate()
    sink.finish(trace(2))
    sink.close(rotate=False)
    assert ids(tmp_path / "trace.json") == [1, 2]
    assert "cannot be written" in caplog.text


def test_a_model_that_changes_the_working_directory_does_not_move_the_files(tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    sink = TraceFile("trace.json")
    monkeypatch.chdir("elsewhere")
    sink.finish(trace(1))
    sink.close(rotate=True)
    assert ids(tmp_path / "trace.json.0") == [1]
