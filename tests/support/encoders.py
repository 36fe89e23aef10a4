"""An embedding model that is only a table, written without PyTorch, whose answers are exact."""

import json

import numpy as np
import tokenizers
from onnx import helper, numpy_helper
from support import onnx_models


def table_encoder(words, table, pooling="mean"):
    """The files of version 1. A text's embedding pools its words' rows. The first word stands for unknown ones."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, words[0]))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    table = np.float32(table)
    nodes = [
        helper.make_node("Constant", [], ["table"], value=numpy_helper.from_array(table)),
        helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"]),
    ]
    ids = onnx_models.tensor("input_ids", "INT64", [None, None])
    states = onnx_models.tensor("last_hidden_state", "FP32", [None, None, table.shape[1]])
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    settings = {
        "config.json": {"architectures": ["BertModel"], "model_type": "bert", "max_position_embeddings": 16},
        "modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules],
        "1_Pooling/config.json": {"embedding_dimension": table.shape[1], "pooling_mode": pooling},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    files = {name: json.dumps(content) for name, content in settings.items()}
    files |= {"tokenizer.json": tokenizer.to_str(), "onnx/model.onnx": onnx_models.build(nodes, [ids], [states])}
    return {f"1/{name}": content for name, content in files.items()}
