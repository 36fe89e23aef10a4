"""Models for the predict routes and for `despina score`."""

import functools

import numpy as np
import pandas as pd
from support import onnx_models

from despina.testing import write_model

ONE = "instance_group { count: 1 }"


def customers(rows, seed=0):
    """`tier` has the categories 1 to 6, whose codes are 0 to 5."""
    random = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "age": random.integers(18, 90, rows).astype(float),
            "monthly spend": random.uniform(0, 100, rows).round(2),
            "tier": pd.Categorical(random.integers(1, 7, rows), range(1, 7)),
            "plan": pd.Categorical(random.choice(["basic", "pro"], rows), ["basic", "pro"]),
        }
    )


@functools.cache
def churn():
    import lightgbm

    table = customers(600)
    target = (table["tier"].astype(int) % 2 == 0) ^ (table["age"] > 70) ^ (table["plan"] == "pro")
    settings = {"objective": "binary", "verbose": -1, "num_threads": 1, "min_data_per_group": 5, "cat_smooth": 1}
    return lightgbm.train(settings, lightgbm.Dataset(table, target), 20)


def write_repository(folder):
    # LightGBM compares FP64 values, and as FP32 one may fall on the other side of a threshold.
    config = 'backend: "fil" max_batch_size: 64 input { name: "input__0" data_type: TYPE_FP64 dims: 4 }'
    write_model(folder, "churn", f"{config} {ONE}", {"1/model.txt": churn().model_to_string()})
    for name, shape, config in (
        ("picture", [None, 3, 8, 8], "max_batch_size: 4"),
        ("large_picture", [None, 3, 224, 224], "max_batch_size: 4"),
        ("unbatched", [None, 2], 'input { name: "x" data_type: TYPE_FP32 dims: [-1, 2] }'),
    ):
        write_model(folder, name, f"{config} {ONE}", onnx_models.onnx_file(onnx_models.identity("FP32", shape)))
    table = np.arange(10, dtype=np.int64) * 10
    write_model(folder, "lookup", f"max_batch_size: 4 {ONE}", {"1/model.onnx": onnx_models.lookup(table)})
    return folder
