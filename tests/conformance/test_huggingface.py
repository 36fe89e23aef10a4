from typing import ClassVar

import numpy as np
from support.encoders import table_encoder

from despina.testing import Conformance, SampleModel, ServerProcess

WORDS = ["?", "one", "two", "três"]
TABLE = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
CONFIG = """
max_batch_size: 8
input { name: "text" data_type: TYPE_STRING dims: 1 }
output { name: "embedding" data_type: TYPE_FP32 dims: -1 }
output { name: "tokens" data_type: TYPE_INT32 dims: 1 }
output { name: "truncated" data_type: TYPE_BOOL dims: 1 }
"""
UNUSED = ("UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT64", "FP16", "FP64", "BF16")


def reference(inputs):
    rows = [[WORDS.index(word) for word in text.decode().split()] for text in inputs["text"].flat]
    return {
        "embedding": np.array([TABLE[row[:16]].mean(0) for row in rows]),
        "tokens": np.int32([[len(row[:16])] for row in rows]),
        "truncated": np.array([[len(row) > 16] for row in rows]),
    }


class TestHuggingFace(Conformance):
    backend = "huggingface"
    lacks: ClassVar = {
        "variable_shapes": "a text is one element, whatever its length",
        **dict.fromkeys(UNUSED, "no task has a tensor of this type"),
    }

    def server(self, repository, *flags):
        return ServerProcess(repository, *flags, env={"DESPINA_CACHE": str(repository.parent / "cache")})

    def model(self, folder):
        texts = (["one"], ["two três", "one " * 15 + "two três", "três"], ["two two one"])
        requests = [{"text": np.array([[text.encode()] for text in each], object)} for each in texts]
        return SampleModel(files=table_encoder(WORDS, TABLE), config=CONFIG, requests=requests, reference=reference)

    def multi_output_model(self, folder):
        return self.model(folder)

    def datatype_model(self, folder, datatype, values):
        return self.model(folder)
