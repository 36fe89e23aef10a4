import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import predict_models
from support.predict_models import churn, customers

from despina import InvalidArgument
from despina.testing import write_model
from despina_predict.model import Model, Slot
from despina_tools.score import chunks, readers
from despina_tools.score.columns import TableInputs, bind

HEADER = "id,age,monthly spend,tier,plan\n"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return predict_models.write_repository(tmp_path_factory.mktemp("scored"))


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "MOST_ROWS", 100)


def cells(path, **options):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, **options))


@pytest.mark.parametrize(("source", "target"), [("csv", "parquet"), ("parquet", "jsonl"), ("jsonl", "csv")])
def test_answers_equal_the_librarys_own_and_other_columns_stay(run, models, tmp_path, source, target):
    table = customers(350, seed=2)
    table.loc[5, ["age", "tier"]] = None
    expected = churn().predict(table)
    table = table[table.columns[::-1]].assign(id=[f"{number:05}" for number in range(350)])
    given, scored = tmp_path / f"in.{source}", tmp_path / f"out.{target}"
    if source == "jsonl":
        table.to_json(given, orient="records", lines=True)
    else:
        getattr(table, f"to_{source}")(given, index=False)
    result = run("score", models / "churn", given, "-o", scored)
    assert result.status == 0, result.err
    if target == "parquet":
        rows = pq.read_table(scored).to_pylist()
    else:
        rows = cells(scored) if target == "csv" else list(map(json.loads, scored.read_text().splitlines()))
    assert [row["id"] for row in rows] == list(table["id"])
    assert list(rows[0]) == [*table.columns, "output__0", "error"]
    np.testing.assert_allclose([float(row["output__0"]) for row in rows], expected, atol=1e-6)


def test_bad_rows_are_reported_by_line_and_the_rest_are_scored(run, models, tmp_path):
    lines = [
        '"two\nlines",30,1,1,pro',
        "=1+1,old,1,1,pro",
        "-5,30,1,9,pro",
        "c,30",
        "",
        "d,30,1e999,1,pro",
        "e,30,1,1,pro",
    ]
    (given := tmp_path / "in.csv").write_text(HEADER + "\n".join(lines))
    result = run("score", models / "churn", given, "-o", tmp_path / "out.csv")
    assert result.status == 3
    for fault in (
        "line 4: column 'age': 'old' is",
        "line 5: column 'tier'",
        "line 6: it has 2 columns",
        "line 8: column",
    ):
        assert fault in result.err
    rows = cells(tmp_path / "out.csv")
    assert [row["id"] for row in rows] == ["two\nlines", "'=1+1", "-5", "c", "d", "e"]
    assert [bool(row["error"]) for row in rows] == [not row["output__0"] for row in rows] == [0, 1, 1, 1, 1, 0]


def test_a_european_export(run, models, tmp_path):
    text = "Kunden\r\n\r\n" + HEADER.replace(",", ";") + "Zoë;75;1.234,5;2;basic\r\n"
    (given := tmp_path / "in.csv").write_bytes(text.encode("cp1252"))
    arguments = ("score", models / "churn", given, "-o", tmp_path / "out.csv")
    assert run(*arguments, "--encoding=cp1252").status == 0
    (row,) = cells(tmp_path / "out.csv", delimiter=";")
    table = customers(1).assign(**{"age": 75.0, "monthly spend": 1234.5})
    table.loc[0, ["tier", "plan"]] = [2, "basic"]
    assert row["id"] == "Zoë" and "." not in row["output__0"]
    assert float(row["output__0"].replace(",", ".")) == pytest.approx(churn().predict(table)[0], abs=1e-6)
    assert "--encoding" in run(*arguments).err


def test_a_failure_late_in_the_file_leaves_the_old_output(run, models, tmp_path):
    (given := tmp_path / "in.csv").write_text("x\n" + "1\n" * 300 + '"2\n3\n')
    (scored := tmp_path / "out.csv").write_text("old")
    result = run("score", models / "lookup", given, "-o", scored)
    assert result.status == 1 and "line 302 has a quote" in result.err
    assert scored.read_text() == "old" and {path.name for path in tmp_path.iterdir()} == {"in.csv", "out.csv"}


def test_a_row_that_the_model_refuses_fails_alone_and_json_lines_keep_their_text(run, models, tmp_path):
    lines = ['{"x": 1, "id": 123456789012345678901234567890}', '{"x": 77}', '{"x": 3, "id": {"a": 1.50}}', "{", "{}"]
    (given := tmp_path / "in.jsonl").write_text("\n".join(lines))
    result = run("score", models / "lookup", given, "-o", tmp_path / "out.jsonl")
    assert result.status == 3 and "line 5: it has no key 'x'" in result.err
    written = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["y"] for line in written] == [10, None, 30, None, None]
    assert all(line.startswith(own[:-1]) for line, own in zip(written, lines[:3], strict=False))


def test_labels_of_an_ensemble_from_a_list_column(run, repository, tmp_path):
    pq.write_table(pa.table({"x": [[1.0, 4, 1, 2], [4, 1, 1, 2]]}), given := tmp_path / "in.parquet")
    result = run("score", repository, given, "-o", tmp_path / "out.parquet", "--name=pipeline", "--keep=")
    assert result.status == 0, result.err
    table = pd.read_parquet(tmp_path / "out.parquet")
    assert list(table["scores.label"]) == ["dog", "cat"] and list(table["scores[cat]"]) == [0.125, 0.5]


def test_a_model_that_does_not_batch(run, models, tmp_path):
    (given := tmp_path / "in.csv").write_text("0.1,2\n3,4\n")
    assert run("score", models / "unbatched", given, "-o", tmp_path / "out.csv").status == 0
    assert [row["y"] for row in cells(tmp_path / "out.csv")] == ["[0.1,2.0]", "[3.0,4.0]"]


def test_a_folder_of_images(run, models, tmp_path):
    (folder := tmp_path / "pictures/more").mkdir(parents=True)
    Image.new("RGB", (9, 9), (1, 2, 3)).save(folder / "a.png")
    (folder.parent / "notes.txt").write_text("not a picture")
    result = run("score", models / "picture", folder.parent, "-o", tmp_path / "out.jsonl", "--pixels=0..255")
    assert result.status == 3 and "file notes.txt: " in result.err
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert (first["file"], [plane[0][0] for plane in first["y"]], second["y"]) == ("more/a.png", [1, 2, 3], None)


def test_infinity_is_no_missing_value_and_an_empty_row_needs_a_choice(run, models, tmp_path):
    (given := tmp_path / "in.jsonl").write_text('{"a": Infinity, "b": NaN}\n{"a": -Infinity, "b": "1"}')
    scored = tmp_path / "out.parquet"
    assert run("score", models / "unbatched", given, "-o", scored).status == 0
    np.testing.assert_array_equal(pq.read_table(scored)["y"].to_pylist(), [[np.inf, np.nan], [-np.inf, 1]])
    (given := tmp_path / "in.csv").write_text("a,b\n1,2\n,\n3,NA\n")
    assert "--empty-rows" in run("score", models / "unbatched", given, "-o", scored).err
    assert run("score", models / "unbatched", given, "-o", scored, "--empty-rows=skip").status == 0
    np.testing.assert_array_equal(pq.read_table(scored)["y"].to_pylist(), [[1, 2], [3, np.nan]])


def test_the_decimal_mark_is_decided_by_the_first_number_that_has_one(run, models, tmp_path):
    given, scored = tmp_path / "in.csv", tmp_path / "out.parquet"
    given.write_text("a;b\n" + "1;2\n" * 150 + "1,234;2\n")
    result = run("score", models / "unbatched", given, "-o", scored)
    assert result.status == 1 and "line 152: '1,234' could be a fraction or thousands" in result.err
    given.write_text(given.read_text() + "0,5;2\n")
    assert run("score", models / "unbatched", given, "-o", scored).status == 0
    np.testing.assert_allclose(pq.read_table(scored)["y"].to_pylist()[-2:], [[1.234, 2], [0.5, 2]])


def test_a_stray_tab_or_quote_spoils_only_its_row_which_keeps_its_id(run, models, tmp_path):
    (given := tmp_path / "in.tsv").write_text('id\tx\na\t1\nb\t2\t3\nc\t"4"5\nd\t6\n')
    assert run("score", models / "lookup", given, "-o", tmp_path / "out.csv").status == 3
    rows = [(row["id"], row["y"]) for row in cells(tmp_path / "out.csv")]
    assert rows == [("a", "10"), ("b", ""), ("c", ""), ("d", "60")]


@pytest.mark.parametrize("broken", [',,"4"5', ",,4"])
def test_a_broken_row_is_not_skipped_as_an_empty_one(run, models, tmp_path, broken):
    (given := tmp_path / "in.csv").write_text(f"id,x\na,1\n,\n{broken}\nd,6\n")
    result = run("score", models / "lookup", given, "-o", tmp_path / "out.csv", "--empty-rows=skip")
    assert result.status == 3 and "line 4: it has" in result.err
    assert [(row["id"], row["y"]) for row in cells(tmp_path / "out.csv")] == [("a", "10"), ("", ""), ("d", "60")]


@pytest.mark.parametrize("lines", [2, 4])
def test_json_lines_that_change_between_the_two_readings_are_refused(tmp_path, lines):
    (given := tmp_path / "in.jsonl").write_text('{"x": 1}\n' * 3)
    source = readers.read_json_lines(given, "utf-8", 100)
    given.write_text('{"x": 1}\n' * lines)
    with pytest.raises(InvalidArgument, match="changed while"):
        list(source.chunks)


def test_half_a_surrogate_pair_spoils_only_its_line(tmp_path):
    (given := tmp_path / "in.jsonl").write_text('{"x": "\\ud800"}\n{"x": "a"}\n')
    (chunk,) = readers.read_json_lines(given, "utf-8", 100).chunks
    assert list(chunk.faults) == [0] and chunk.rows.to_pylist()[1] == {"x": "a"}


def with_optional_inputs(*names):
    inputs = {name: Slot(name, "FP32", (1,), batched=True, optional=True) for name in names}
    return Model("model", "", inputs, {}, {"max_batch_size": 8})


def source_of(rows):
    return chunks.Source(rows.schema, iter(()), len(rows), "row", "row")


def test_an_input_takes_no_column_of_another_and_some_column_must_be_taken():
    source = source_of(pa.record_batch({"x": [1]}))
    assert [each.reader.name for each in bind(with_optional_inputs("X", "x"), source, [])] == ["x"]
    with pytest.raises(InvalidArgument, match="no column for any of the inputs 'y'"):
        bind(with_optional_inputs("y"), source, [])


def test_rows_of_one_form_share_a_batch_though_others_lie_between():
    rows = pa.record_batch({"a": [0, 1, 2, 3], "b": [1, None, 1, None]})
    inputs = TableInputs(with_optional_inputs("a", "b"), source_of(rows), [], "", "")
    batches = inputs.batches(chunks.Chunk(rows, range(4), 4))
    assert [batch.rows.tolist() for batch in batches] == [[1, 3], [0, 2]]
    assert [batch.inputs["a"].tolist() for batch in batches] == [[[1], [3]], [[0], [2]]]


WORDS = """
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        words = requests[0].inputs()[0].as_numpy().item().split(b" ")
        return [pb.InferenceResponse([pb.Tensor("lengths", np.int32(list(map(len, words))))])]
"""


@pytest.fixture
def score_words(run, tmp_path):
    """Scores with a model that gives the length of each word of one text."""
    tensors = 'input { name: "text" data_type: TYPE_STRING dims: -1 }'
    tensors += ' output { name: "lengths" data_type: TYPE_INT32 dims: -1 }'
    model = write_model(tmp_path / "models", "words", tensors, {"1/model.py": WORDS})

    def score(given, *flags):
        result = run("score", model, given, "-o", tmp_path / "out.csv", "--whole-outputs", *flags)
        assert result.status == 0, result.err
        return [row["lengths"] for row in cells(tmp_path / "out.csv")], result.err

    return score


@pytest.mark.parametrize(("header", "other"), [("", "yes"), ("id,review\n", "no")])
def test_a_numbered_column_of_texts_may_have_a_header_or_none(score_words, tmp_path, header, other):
    (given := tmp_path / "in.csv").write_text(f"{header}101,great film\n102,bad\n")
    lengths, notes = score_words(given, "--columns=2")
    assert lengths == ["[5,4]", "[3]"] and f"--csv-header={other}" in notes


def test_a_comma_and_a_space_within_a_title_do_not_strip_the_cells(score_words, tmp_path):
    (given := tmp_path / "in.csv").write_text('id,"a, b",text\n1,c, indented\n')
    assert score_words(given) == (["[0,8]"], f"Wrote 1 row to {tmp_path / 'out.csv'}.\n")


def test_linked_folders_are_followed_but_not_in_a_loop(score_words, tmp_path):
    for folder, text in (("in", "a"), ("elsewhere", "bb")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "file.txt").write_text(text)
    (tmp_path / "in/linked").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../in")
    assert score_words(tmp_path / "in")[0] == ["[1]", "[2]"]


def test_what_pandas_saves_in_its_own_way(run, models, tmp_path):
    table = pd.DataFrame({"customer": range(100, 350), "x": 1, "waited": pd.Timedelta(seconds=61)})
    table.set_index("customer").to_parquet(given := tmp_path / "in.parquet")
    for target in ("out.csv", "out.parquet"):
        assert run("score", models / "lookup", given, "-o", tmp_path / target).status == 0
    rows = cells(tmp_path / "out.csv")
    assert [int(row["customer"]) for row in rows] == list(range(100, 350))
    assert rows[0]["waited"].endswith("0:01:01")
    assert pd.read_parquet(tmp_path / "out.parquet").reset_index().customer.tolist() == list(range(100, 350))
    table.assign(month=pd.Period("2020-01")).to_parquet(given)
    assert (
        "column 'month' holds pandas' periods" in run("score", models / "lookup", given, "-o", tmp_path / "o.csv").err
    )


@pytest.mark.parametrize("ids", [[7, 8], [7, 9, 20]])
def test_an_index_is_not_sent_as_a_feature(run, models, tmp_path, ids):
    pd.DataFrame({"id": ids, "a": 1.0, "b": 2.0}).set_index("id").to_parquet(given := tmp_path / "in.parquet")
    assert run("score", models / "unbatched", given, "-o", tmp_path / "out.csv").status == 0
    assert [(int(row["id"]), json.loads(row["y"])) for row in cells(tmp_path / "out.csv")] == [
        (it, [1, 2]) for it in ids
    ]
