from typing import ClassVar

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support.tables import dumped

from despina.testing import Conformance, SampleModel, ServerProcess

CONFIG = """
max_batch_size: 8
input { name: "X" data_type: TYPE_FP64 dims: 3 }
output { name: "predict" data_type: TYPE_%s dims: 1 }
output { name: "predict_proba" data_type: TYPE_FP64 dims: 2 }
"""


def classifier(labels, datatype):
    rows = np.random.default_rng(0).normal(size=(40, 3))
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(rows, labels[(rows[:, 0] > 0).astype(int)])
    return SampleModel(
        files={"1/model.joblib": dumped(pipeline)},
        config=CONFIG % datatype.replace("BYTES", "STRING"),
        requests=[{"X": rows[:1]}, {"X": rows[1:4]}, {"X": rows[4:8]}],
        reference=lambda inputs: {
            "predict": pipeline.predict(inputs["X"])[:, None],
            "predict_proba": pipeline.predict_proba(inputs["X"]),
        },
    )


class TestSklearn(Conformance):
    backend = "sklearn"
    lacks: ClassVar = {
        "variable_shapes": "a pipeline is fitted to a fixed number of columns",
        "BF16": "scikit-learn has no bfloat16",
    }

    def server(self, repository, *flags):
        # The cases that are not about hosting then import scikit-learn once.
        return ServerProcess(repository, *flags, "--backend-config=allow-pickle=true", "--hosting=thread")

    def model(self, folder):
        return classifier(np.array([3, 7]), "INT64")

    def multi_output_model(self, folder):
        return self.model(folder)

    def datatype_model(self, folder, datatype, values):
        labels = np.array(["no", "sí"]) if datatype == "BYTES" else np.array([0, 1], values.dtype)
        return classifier(labels, datatype)
