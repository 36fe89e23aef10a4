"""A table of customers, pipelines that are fitted on it, and a client that sends rows to the backend `sklearn`."""

import contextlib
import importlib
import io
import itertools
import json
import sys

import httpx
import joblib
import numpy as np
import pandas as pd
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from despina.backend import numpy_dtype
from despina.testing import ServerProcess, write_model
from despina.testing.protocols import ask


def customers(count=120):
    """A frame whose first 12 rows hold a missing value of each kind, and whether each customer stays."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": [f"{number:05}" for number in range(count)],
            "age": random.integers(18, 80, count).astype(float),
            "plan": random.choice(["basic", "pro", "équipe", ""], count),
            "region": random.integers(1, 7, count),
            "member": random.random(count) < 0.5,
            "agreed": pd.Series(random.random(count) < 0.5, dtype=object),
            "joined": pd.to_datetime("2024-01-01") + pd.to_timedelta(random.integers(0, 4, count), "D"),
            "note": random.choice(["very good service", "slow and bad", "good price", "bad line"], count),
        }
    )
    stays = (frame.age > 45) ^ frame.region.isin([2, 5]) ^ (frame.plan == "pro")
    for row, name in enumerate(["age", "plan", "agreed", "joined"], 2):
        frame.loc[[row, row + 90], name] = np.nan
    return frame, np.where(stays, "stays", "leaves")


def churn_pipeline(last=None):
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["age"]),
        (make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore")), ["plan"]),
        (OneHotEncoder(), ["region", "member", "agreed"]),
        sparse_threshold=0,
    )
    return make_pipeline(columns, LogisticRegression() if last is None else last)


def dumped(estimator, **options):
    joblib.dump(estimator, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@contextlib.contextmanager
def module_from(folder, name, source):
    """Import a module as a training script would, from beside it."""
    (folder / f"{name}.py").write_text(source)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))
        del sys.modules[name]


def records(frame):
    """Rows as JSON has them."""

    def plain(value):
        if value is pd.NaT or value is pd.NA or (isinstance(value, float) and np.isnan(value)):
            return None
        return value.isoformat() if hasattr(value, "isoformat") else value

    return [{name: plain(value) for name, value in row.items()} for row in frame.to_dict("records")]


def assert_same(served, expected):
    expected = np.asarray(expected.toarray() if hasattr(expected, "toarray") else expected)
    expected = expected.reshape(len(expected), -1)
    assert served.reshape(len(served), -1).shape == expected.shape
    if served.dtype == object:
        assert [value.decode() for value in served.flat] == [str(value) for value in expected.flat]
    else:
        np.testing.assert_allclose(served.reshape(expected.shape), expected.astype(float), rtol=1e-9, atol=1e-12)


class Tables:
    """A server in explicit mode, and the calls that tests make on it."""

    def __init__(self, server, repository, http):
        self.server, self.repository, self.http = server, repository, http
        self._numbers = itertools.count()

    @classmethod
    @contextlib.contextmanager
    def serve(cls, repository, *flags, **options):
        with (
            ServerProcess(repository, "--model-control-mode=explicit", *flags, **options) as server,
            httpx.Client(base_url=f"http://{server.http}/v2/", timeout=300) as http,
        ):
            yield cls(server, repository, http)

    def attempt(self, files, config=None):
        name = f"model{next(self._numbers)}"
        write_model(self.repository, name, config, {f"1/{path}": content for path, content in files.items()})
        return name, self.http.post(f"repository/models/{name}/load")

    def load(self, files, config=None):
        name, reply = self.attempt(files, config)
        assert reply.is_success, reply.text
        return name

    def load_estimator(self, estimator, files=()):
        return self.load({"model.joblib": dumped(estimator), **dict(files)}, 'backend: "sklearn"')

    def refusal(self, files, config=None):
        _, reply = self.attempt(files, config)
        assert not reply.is_success
        return reply.json()["error"]

    def metadata(self, name):
        return self.http.get(f"models/{name}").json()

    def config(self, name):
        return self.http.get(f"models/{name}/config").json()

    def tensors(self, name, rows):
        """Rows of plain values, encoded as the model's metadata says."""
        metadata, tensors = self.metadata(name), {}
        for entry in metadata["inputs"]:
            if entry["name"] not in rows[0]:
                continue
            plain = metadata["properties"]["plain"]["inputs"].get(entry["name"], {})
            values = [row[entry["name"]] for row in rows]
            values = [[value] for value in values] if entry["shape"][1:] == [1] else values
            if plain.get("encoding") == "json":
                values = [[json.dumps(value).encode() for value in row] for row in values]
            elif plain.get("encoding") == "text":
                values = [[(plain["missing"] if each is None else each).encode() for each in row] for row in values]
            tensors[entry["name"]] = np.array(values, numpy_dtype(entry["datatype"]))
        return tensors

    def infer(self, name, tensors):
        return ask(self.server, "http", name, [(tensors, ())])[0]

    def predict(self, name, rows):
        return self.infer(name, self.tensors(name, rows))

    def check(self, estimator, data, outputs, files=()):
        """Serve the estimator, which must have just these outputs and its own answers, for all rows and each alone."""
        name = self.load_estimator(estimator, files)
        if isinstance(data, pd.DataFrame):
            rows = records(data)
        elif isinstance(data, np.ndarray):
            rows = [{"X": list(row.values())} for row in records(pd.DataFrame(data))]
        else:
            rows = [{"text" if isinstance(row, str) else "X": row} for row in data]
        together = self.predict(name, rows)
        alone = [self.predict(name, [row]) for row in rows[:7]]
        assert list(together) == outputs.split()
        for method in together:
            expected = getattr(estimator, method)(data.copy())
            assert_same(together[method], expected)
            assert_same(np.concatenate([answer[method] for answer in alone]), expected[:7])
        return name
