"""Files as people save them give the values that were meant, or a message that names the cause."""

import base64
import csv
import io
import json
import os
import threading
import unicodedata

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from despina import Error
from despina.backend import Feature
from despina_predict.model import Model, Slot
from despina_tools.client.wire import as_list
from despina_tools.inputs import files
from despina_tools.inputs.values import Reading
from despina_tools.inputs.words import read_words


def model(*slots):
    return Model("m", "", {slot.name: slot for slot in slots}, {}, {"max_batch_size": 8 * slots[0].batched})


THREE = model(Slot("x", "FP64", (3,), True))
ONE = model(Slot("x", "FP64", (1,), True))
TEXT = model(Slot("text", "BYTES", (1,), True))
MIXED = model(Slot("city", "BYTES", (1,), True), Slot("age", "UINT8", (1,), True))
ROWS = [[1.5, -2, 1234.25], [0.125, 5, 6]]


@pytest.fixture
def read(tmp_path):
    def read(content, model=THREE, name="rows.csv", **reading):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        rows = read_words([str(tmp_path / name)], model, Reading(**reading))
        values = [{name: as_list(array)[0] for name, array in row.items()} for row in rows]
        return values if len(model.inputs) > 1 else [next(iter(row.values())) for row in values]

    return read


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2,1234.25\n0.125,5,6",
        "a,b,c\r\n1.5,-2,1234.25\r\n0.125,5,6\r\n",
        "\ufeffa;b;c\n1,5;-2;1234,25\n0,125;5;6\n",
        "Readings, March\n\na;b;c\n1,5;\u22122;1.234,25\n\n0,125;5;6\n\n",
        "Readings;;\na;b;c\n1,5;-2;1\u00a0234,25\n0,125;5;6",
        'a,b,c\n"1,5",-2,"1234,25"\n"0,125",5,6',
        'a,b,c\n1.5,-2,"1,234.25"\n1.25E-1,+5,6.',
        "sep=|\na|b|c\n1.5|-2|1234.25\n.125|5|6",
        ",a,b,c\n0,1.5,-2,1234.25\n1,0.125,5,6",
        "a, b, c,,\n 1.5, -2, 1234.25,,\n0.125, 5, 6,,",
        "a,b,c\n1.5,-2,1234.25\na,b,c\n0.125,5,6",
        "Année\tb\tc\n1.5\t-2\t1234.25\n0.125\t5\t6".encode("utf-16"),
        "Année,b,c\r1.5,-2,1234.25\r0.125,5,6",
        "# a b c\n1.500000e+00 -2.000000e+00 1.234250e+03\n1.250000e-01 5.000000e+00 6.000000e+00\n",
        "  1.5    -2  1234.25 \n0.125     5        6\n",
        '"a" "b" "c"\n"1" 1.5 -2 1234.25\n"2" 0.125 5 6\n',
        "# made on Monday\n# a,b,c\n1.5,-2,1234.25\n0.125,5,6",
        "Year,2024\n,a,b,c\n,1.5,-2,1234.25\n,0.125,5,6",
        "Readings,,\n,,\n1.5,-2,1234.25\n0.125,5,6",
        "1.5,-2,1234.25,\n0.125,5,6,\n",
    ],
)
def test_csv_as_spreadsheets_save_it(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b;c\n1,234;2;3", "line 2: '1,234' could be a fraction or thousands"),
        ("a;b;c\n1.234;2;3", "line 2: '1.234' could be a fraction or thousands"),
        ("a;b;c\n1,5;2;3\n1.5;2;3", "line 2 has '1,5' but line 3 has '1.5'"),
        ("a,b,c\n1,5,2,5,3,5", "decimal commas need quotes"),
        ("1,2,x\n4,5,6", "line 1, column 3: 'x' is not a number"),
        ("a,b,c\nNA,#N/A,#DIV/0!\n1,2,3", "line 2, column 'c': '#DIV/0!' is not a number"),
        ("a,b,c\n10%,$20,30 €\n1,2,3", "line 2, column 'a': '10%' is not a number"),
        ("x,,3\n4,5,6", "line 1, column 1: 'x' is not a number"),
        ("a,b,c\nn.a.,n.a.,n.a.\n4,5,6", "line 2, column 'a': 'n.a.' is not a number"),
        ("a,b,c\n1,2,3\n,,\n4,5,6", "line 3 is empty, and could be a gap or a row of missing values"),
        (",,\n4,5,6", "line 1 is empty"),
        ("a,b,c\n1,2,3\n,,\n", "line 3 is empty, and could be a gap or a row of missing values"),
        ("a;b;c\r\n1;2;3\r\n;;\r\n\r\n", "line 3 is empty"),
        ("a,b,c\n1,2,3\nTotal,2,3", "line 3 is a row of totals"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8,9\n12,15,18", "line 5 is a row of totals"),
        ("1,2,3\n" * 60 + "1,2,3,4", "line 61 has 4 columns where the rest have 3"),
        ("a,b,c\n1,2,30%", "format the cells as plain numbers"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8", "line 3 has 2 columns where the rest have 3"),
        ("id,a,b,c\n1,2,3,4", "it has 4 columns ('id', 'a', 'b', 'c'), which do not make a row"),
        ("0,1,2\n4,5,6", "could be data or numbered columns"),
        ('a,b,c\n1,"2,3\n4,5,6', "line 2 has a quote that is not closed"),
        ("a,b,c\n", "no row follows the header on line 1"),
        ("", "it has no rows"),
    ],
)
def test_doubtful_csv_is_refused(read, content, message):
    with pytest.raises(Error) as caught:
        read(content)
    assert "rows.csv: " in str(caught.value) and message in str(caught.value)


def test_flags_settle_doubts(read):
    assert read("a;b;c\n1,234;2;3", decimal=",") == [[1.234, 2, 3]]
    assert read("a;b;c\n1,234;2;3", decimal=".") == [[1234, 2, 3]]
    assert read("0,1,2\n4,5,6", header="yes") == [[4, 5, 6]]
    assert read("0,1,2\n4,5,6", header="no") == [[0, 1, 2], [4, 5, 6]]
    assert read("Sales\nid,A,b,c\nx7,1,2,3", columns=["c", "a", "3"]) == [[3, 1, 2]]
    assert read("a,2023,2024\n1,2,3", ONE, columns=["a"]) == [[1]]


NAN = float("nan")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "NA,,0.25\n1,2,\n"),
        ("a.csv", ",,0.25\n1,2,\n"),
        ("a.csv", '"","a","b","c"\n"1",NA,NA,0.25\n"2",1,2,NA\n'),
        ("a.csv", "a;b;c\n#N/A;NULL;0,25\n1;2;<NA>\n"),
        ("a.txt", "nan nan 0.25\n1 2 nan\n"),
        ("a.json", '[[null, "NaN", 0.25], [1, 2, NaN]]'),
        ("a.jsonl", '{"a": null, "b": null, "c": 0.25}\n{"c": null, "b": 2, "a": 1}'),
    ],
)
def test_missing_values_become_nan(read, name, content):
    np.testing.assert_equal(read(content, name=name), [[NAN, NAN, 0.25], [1, 2, NAN]])


def test_no_row_is_dropped(read):
    ends_empty = pd.DataFrame([[1, 2, 3], [NAN] * 3], columns=list("abc")).to_csv(index=False)
    np.testing.assert_equal(read(ends_empty, empty_rows="missing"), [[1, 2, 3], [NAN] * 3])
    assert read(ends_empty, empty_rows="skip") == [[1, 2, 3]]
    np.testing.assert_equal(read("NA,NA,NA\n1,2,"), [[NAN] * 3, [1, 2, NAN]])
    np.testing.assert_equal(read("1,2,\n3,4,"), [[1, 2, NAN], [3, 4, NAN]])
    np.testing.assert_equal(read("1,2,3\n,,\n\n4,5,6", empty_rows="missing"), [[1, 2, 3], [NAN] * 3, [4, 5, 6]])
    assert read("1,2,3\n,,\n4,5,6", empty_rows="skip") == [[1, 2, 3], [4, 5, 6]]
    np.testing.assert_equal(read(pd.DataFrame({"a": [NAN, 1, NAN]}).to_csv(index=False), ONE), [[NAN], [1], [NAN]])
    with pytest.raises(Error, match="line 3 is empty"):
        read("a\n1\n\n2\n", ONE)
    assert read("one\ntext\nNA", TEXT) == [["one"], ["text"], ["NA"]]
    with pytest.raises(Error, match=r"line 2, input 'age' .* cannot hold nan"):
        read("age,city\n,Bern", MIXED)


def test_a_row_of_totals_is_not_sent_unasked(read):
    content = "id,a,b,c\nx,1,2,3\nGrand Total,1,2,3"
    with pytest.raises(Error, match="line 3 is a row of totals"):
        read(content, columns=["a", "b", "c"])
    assert len(read(content, columns=["a", "b", "c"], totals="skip")) == 1
    assert len(read(content, columns=["a", "b", "c"], totals="send")) == 2
    assert len(read("1,0,0\n0,1,0\n0,0,1\n1,1,1")) == 4


@pytest.mark.parametrize(("word", "encoding"), [("кошка", "cp1251"), ("猫咪", "gbk"), ("café", "cp1252")])
def test_a_legacy_code_page_must_be_named(read, word, encoding):
    content = f"text\n{word}\n".encode(encoding)
    with pytest.raises(Error, match=r"rows\.csv:2: this line is not UTF-8; .* --encoding"):
        read(content, TEXT)
    assert read(content, TEXT, encoding=encoding) == [[word]]


FEATURES = (Feature("age"), Feature("home_town", ("Bern", "NA", "St Gallen")), Feature("size", (1, 2, 3)))
NAMED = model(Slot("x", "FP64", (3,), True, features=FEATURES))
PEOPLE = pd.DataFrame({"id": ["p", "q"], "size": [3, None], "home town": ["St Gallen", "NA"], "age": [41.5, 7]})
CODED = [[41.5, 2, 2], [7, 1, NAN]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", PEOPLE.to_csv()),
        ("a.csv", "Customers\n\n" + PEOPLE.rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",")),
        ("a.csv", "41.5,St Gallen,3\n7,NA,"),
        ("a.jsonl", PEOPLE.to_json(orient="records", lines=True)),
        *(("a.json", PEOPLE.to_json(orient=form)) for form in ("records", "columns", "index", "split", "table")),
        ("a.json", json.dumps(PEOPLE.to_dict("list"))),
        ("a.json", json.dumps({"instances": PEOPLE.to_dict("records")})),
        ("a.json", json.dumps(list(csv.DictReader(io.StringIO(PEOPLE.to_csv()))))),
        ("a.json", '[[41.5, "St Gallen", 3], [7, "NA", null]]'),
        ("a.json", '{"x": [[41.5, 2, 2], [7, 1, null]], "id": 7}'),
    ],
)
def test_features_go_by_name_and_categories_by_value(read, name, content):
    np.testing.assert_equal(read(content, NAMED, name), CODED)


def test_accents_match_however_they_are_stored(read):
    towns = model(Slot("x", "FP64", (2,), True, features=(Feature("âge"), Feature("town", ("Bern", "Zürich HB")))))
    assert read(unicodedata.normalize("NFD", "town,âge\nZürich\u00a0HB,7"), towns) == [[7, 1]]


def test_typed_categories_go_by_value():
    assert read_words(["41.5, St Gallen, 3"], NAMED, Reading())[0]["x"].tolist() == CODED[:1]


def test_chosen_columns_go_by_name_or_stand_for_features(read):
    assert read("size,home_town,age\n3,Bern,41", NAMED, columns=["size", "home_town", "age"]) == [[41, 0, 2]]
    assert read("size,town,years\n3,Bern,41", NAMED, columns=["years", "town", "size"]) == [[41, 0, 2]]
    with pytest.raises(Error, match="--columns has nothing named 'age', 'home_town'"):
        read("size,town,years\n3,Bern,41", NAMED, columns=["size", "town", "years"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "size,home_town,agee\n3,Bern,41", "no column for the model's features 'age'; did you mean 'agee'"),
        ("a.csv", "a,b,c\n41,Bern,3", "no column for the model's features 'age', 'home_town', 'size'"),
        ("a.csv", "age,age,home_town,size\n1,2,Bern,3", "2 columns are named 'age'"),
        ("a.csv", "age,home_town,size\n41,Bern,0", "line 2, column 'size': 0 is not a category .* it has 1, 2, 3"),
        ("a.csv", "age,home_town,size\n41,bern,1", "'bern' is not a category .* did you mean 'Bern'"),
        ("a.json", '[{"age": 1, "home_town": "Bern"}]', "no key for the model's features 'size'"),
    ],
)
def test_what_does_not_match_is_named(read, name, content, message):
    with pytest.raises(Error, match=message):
        read(content, NAMED, name)


def test_one_column(read):
    assert read("celsius\n1,5\n20,25", ONE) == [[1.5], [20.25]]
    assert read("text\nwell, yes\nno; never", TEXT) == [["well, yes"], ["no; never"]]
    assert read('id;review\n1;"two\nlines"\n2;ok', TEXT, columns=["review"]) == [["two\nlines"], ["ok"]]


def test_a_row_that_equals_the_header_is_kept_if_it_could_be_data(read, capsys):
    assert read("text\none\ntext\ntwo", TEXT) == [["one"], ["text"], ["two"]]
    assert read("0,1,2\n0,1,2\n4,5,6", header="yes") == [[0, 1, 2], [4, 5, 6]]
    assert read("a,b,c\n1,2,3\na,b,c\n4,5,6") == [[1, 2, 3], [4, 5, 6]]
    assert "Skipped line 3" in capsys.readouterr().err


def test_a_pipe_is_read_whole_or_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "TEXT_LIMIT", 4)
    monkeypatch.setattr(files, "BINARY_LIMIT", 16)

    def piped(data):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return read_words(["-"], TEXT, Reading())[0]["text"].item()

    assert piped(b"x" * 16) == b"x" * 16
    with pytest.raises(Error, match="standard input is larger than the limit"):
        piped(b"x" * 17)

    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[b"y" * 16], daemon=True).start()
    assert read_words([str(pipe)], TEXT, Reading())[0]["text"].item() == b"y" * 16


def test_columns_go_to_the_inputs_that_they_name(read):
    assert read("People\nAge;note;City\n41;x;Zürich", MIXED) == [{"city": ["Zürich"], "age": [41]}]
    with pytest.raises(Error, match=r"line 2, input 'age' .* cannot hold 300"):
        read("age,city\n300,Bern", MIXED)


@pytest.mark.parametrize(
    "document",
    [
        ROWS,
        {"x": ROWS},
        [{"x": row} for row in ROWS],
        {"inputs": [{"name": "x", "datatype": "FP64", "shape": [2, 3], "data": ROWS[0] + ROWS[1]}]},
        {"data": [{"x": {"content": ROWS[0], "shape": [3]}}, {"x": ROWS[1]}]},
        {"data": [[{"x": {"b64": base64.b64encode(np.array(row).tobytes()).decode()}}] for row in ROWS]},
    ],
)
def test_json_forms(read, document):
    assert read(json.dumps(document), name="rows.json") == ROWS
    assert read(json.dumps(document, indent=1).replace("\n", "\r\n").encode("utf-16"), name="rows.JSON") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"x": [1, 2, 3],\n}', "line [12] is not JSON"),
        ('{"x": [1, 2, 3], "x": [4, 5, 6]}', "the key 'x' appears twice"),
        ('{"X": [1, 2, 3]}', "did you mean 'x'?"),
        ('[1, "2", 3]', "cannot hold '2'"),
        ("[[1, 2, 3], [4]]", "different lengths"),
        ("[1, 2, 1e999]", "too large a number"),
        ('{"x": {"content": [1, 2, 3], "shape": [4]}}', r"has 3 values for its shape \[4\]"),
        ("[" * 100_000, "nested too deeply"),
        ('[{"x": [1, 2, 3]}, {}]', "also needs input 'x'"),
    ],
    ids=lambda value: value[:30],
)
def test_faulty_json(read, content, message):
    with pytest.raises(Error, match=message):
        read(content, name="rows.json")


def test_json_lines_and_arrays(read, tmp_path):
    assert read("\n".join(map(json.dumps, ROWS)), name="rows.jsonl") == ROWS
    np.savez(tmp_path / "a.npz", city=np.array([["Bern"]]), age=np.array([[7]], ">i8"))
    assert read((tmp_path / "a.npz").read_bytes(), MIXED, "b.npz") == [{"city": ["Bern"], "age": [7]}]
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(Error, match="not a numpy file of numbers or strings"):
        read((tmp_path / "objects.npy").read_bytes(), name="b.npy")


def test_one_value_goes_with_every_row():
    rows = read_words(["city=Bern", "city=a=b", "7"], MIXED, Reading())
    assert [(row["city"].item(), row["age"].item()) for row in rows] == [(b"Bern", 7), (b"a=b", 7)]


def test_a_file_past_the_limit_is_refused(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(Error, match="larger than the limit of 64 MiB"):
        read_words([str(tmp_path / "big.csv")], THREE, Reading())


def test_images(tmp_path):
    image, path = Image.new("RGB", (2, 1), (255, 0, 0)), tmp_path / "photo.PNG"
    image.putpixel((1, 0), (0, 0, 255))
    turned = Image.Exif()
    turned[274] = 6  # A camera held upright: the left pixel belongs at the top.
    image.save(path, exif=turned)

    def tensor(datatype, dims, batched=True, **reading):
        return read_words([str(path)], model(Slot("x", datatype, dims, batched)), Reading(**reading))[0]["x"]

    assert tensor("UINT8", (-1, -1, 3)).tolist() == [[[[255, 0, 0]], [[0, 0, 255]]]]
    assert tensor("FP32", (1, 3, 2, 1), False, pixels="-1..1").tolist() == [[[[1], [-1]], [[-1], [-1]], [[-1], [1]]]]
    resized = tensor("FP32", (3, 8, 4))
    assert resized.shape == (1, 3, 8, 4)
    assert resized[0, :, 0, 0] == pytest.approx([(1 - 0.485) / 0.229, -0.456 / 0.224, -0.406 / 0.225])
    assert tensor("BYTES", (1,)).item() == tensor("UINT8", (-1,)).tobytes() == path.read_bytes()
    path.write_bytes(b"not a picture")
    with pytest.raises(Error, match=r"photo\.PNG: it is not an image"):
        tensor("FP32", (3, 8, 8))
