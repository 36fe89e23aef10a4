"""Rows for a pipeline with a column of each kind, as JSON. Each is refused as invalid, or answered as it is alone."""

import json
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from stress.fuzz.mutations import change_value
from support.tables import customers, dumped, records

from despina.backend import Context, InvalidArgument, numpy_dtype
from despina_sklearn.estimator import EstimatorPredictor

FRAME, STAYS = customers()
FRAME["tier"] = np.array([1, 2.5, None] * 40, object)
FRAME["joined"] = FRAME["joined"].dt.tz_localize("Europe/Paris")
DATES = ["2024-03-31T02:30", "2024-10-27T02:30", "0001-01-01", "9999-12-31T23:59-23:00", "2024", "<NA>", "2024-1-1T0Z"]

warnings.simplefilter("ignore")


def predictor():
    columns = make_column_transformer(
        (SimpleImputer(), ["age"]),
        (OneHotEncoder(handle_unknown="ignore"), ["plan", "joined", "tier"]),
        (OneHotEncoder(), ["region", "member", "agreed"]),
        (CountVectorizer(), "note"),
    )
    file = Path(tempfile.mkdtemp(), "model.joblib")
    file.write_bytes(dumped(make_pipeline(columns, LogisticRegression()).fit(FRAME, STAYS)))
    unused = {"name": "m", "version": 1, "path": file.parent, "config": {}, "client": None, "metrics": None}
    context = Context(**unused, file=file, logger=logging.getLogger("fuzz"), settings={"allow-pickle": "true"})
    return EstimatorPredictor(context)


PREDICTOR = predictor()


def seeds():
    rows = records(FRAME)
    rows[7]["joined"] = "9999-12-31T23:59-23:00"
    return [json.dumps(rows[start : start + 2]).encode() for start in (0, 2, 4, 6)]


def mutate(data, chance):
    try:
        rows = json.loads(data)
        row = chance.choice(rows)
        name = chance.choice(list(row))
        row[name] = chance.choice(DATES) if name == "joined" else change_value(row[name], chance)
    except (IndexError, KeyError, RecursionError, TypeError, ValueError):
        return None
    return json.dumps(rows).encode()


def tensor(spec, values):
    plain = PREDICTOR.plain["inputs"].get(spec.name, {})
    if plain.get("encoding") == "json":
        values = [json.dumps(value).encode() for value in values]
    elif spec.datatype == "BYTES":
        values = [(plain["missing"] if each is None else each).encode(errors="surrogatepass") for each in values]
    return np.array(values, numpy_dtype(spec.datatype)).reshape(len(values), 1)


def check(data):
    try:
        rows = json.loads(data)
        tensors = {spec.name: tensor(spec, [row[spec.name] for row in rows]) for spec in PREDICTOR.inputs}
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError):
        return "no request"
    if not rows:
        return "no request"
    try:
        together = PREDICTOR.run(tensors, ["predict_proba"])
    except InvalidArgument as error:
        error.message.encode()
        return "refused"
    alone = PREDICTOR.run({name: each[:1] for name, each in tensors.items()}, ["predict_proba"])
    np.testing.assert_allclose(alone["predict_proba"], together["predict_proba"][:1], atol=1e-9)
    return "accepted"
