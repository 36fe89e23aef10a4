"""CSV and JSON Lines as `despina score` reads and writes them: no row is lost, and no cell changes or can be run."""

import csv
import io
import json
import tempfile
from pathlib import Path

from despina import InvalidArgument
from despina_tools.inputs.layout import Expected
from despina_tools.score import readers
from despina_tools.score.writers import CsvWriter, JsonLinesWriter

ROWS_IN_CHUNK = 3


def seeds():
    yield b'\0id,x,note\n007,1.5,"two\nlines"\n008,,=1+1\n009,-2,"a ""b"""\n010,3,@c\n'
    yield "\0\ufeffTitle\r\n\r\nid;x\r\nZoë;1,5\r\n+1;2\r\n".encode()
    yield b"\0x\ty\nfirst\t1\t2\nsecond\t3\t4\n"
    yield b'\0id,x\n"a"b,1\nc\n'
    yield b'\0x\n1\n\n"a"b\n2\n'
    yield b"\0" + "x\n1\n\n2\n".encode("utf-16")
    yield b'\1{"x": 1, "id": "=a\\u00e9"}\n\n{"x": 2.5, "id": {"a": [1.50]}}\n{"x": null}\n{"x": NaN}\n'
    yield b'\1{"x": 123456789012345678901234567890}\n{"x": true}\n[1]\n{'
    yield b'\1{"x": "\\ud800"}\n{"\\udfff": 1}\n{"x": ["\\ud800", NaN]}\n{"x": "a"}'


def check(data):
    is_json = bool(data and data[0] % 2)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "table").write_bytes(data[1:])
        try:
            if is_json:
                source = readers.read_json_lines(path, "utf-8", ROWS_IN_CHUNK)
            else:
                source = readers.read_csv(path, Expected({"x"}, "auto", True, False), "utf-8", ROWS_IN_CHUNK, "")
            chunks = list(source.chunks)
        except (InvalidArgument, UnicodeDecodeError, csv.Error):
            return "refused"
    places = [place for chunk in chunks for place in chunk.places]
    assert places == sorted(set(places)) and len(places) == sum(len(chunk.rows) for chunk in chunks)
    if is_json:
        assert len(places) == source.total
        check_json_lines(chunks)
    check_csv(source, chunks)
    return "refused" if any(chunk.faults for chunk in chunks) else "accepted"


def check_json_lines(chunks):
    for chunk in chunks:
        JsonLinesWriter(file := io.BytesIO(), chunk.rows.num_columns).write(chunk.rows, None)
        for given, written in zip(chunk.lines, file.getvalue().split(b"\n")[:-1], strict=True):
            row = json.loads(written)
            for key, value in json.loads(given or "{}").items():
                assert isinstance(value, (float, list, dict)) or row[key] == value


def check_csv(source, chunks):
    file = io.BytesIO()
    writer = CsvWriter(file, source.schema, delimiter=",", decimal=".", bom=False, keep_formulas=False)
    for chunk in chunks:
        writer.write(chunk.rows, None)
    writer.close()
    written = list(csv.reader(io.StringIO(file.getvalue().decode(), newline="")))
    given = [source.schema.names]
    for chunk in chunks:
        given += zip(*(column.to_pylist() for column in chunk.rows.columns), strict=True)
    for before, after in zip(given, written, strict=True):
        for cell, text in zip(before, after, strict=True):
            assert not text.lstrip(" ").startswith(("=", "@"))
            assert not source.delimiter or text in (cell, f"'{cell}")
