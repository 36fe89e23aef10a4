"""Puts an example's pretrained weights into its model repository, and says how to call it."""

import argparse
import filecmp
import functools
import os
import shutil
import sys
from pathlib import Path

import weights

HERE = Path(os.path.relpath(Path(__file__).parent))

SETTINGS = ("config.json", "modules.json", "sentence_bert_config.json", "1_Pooling/config.json")
SETTINGS += ("config_sentence_transformers.json", "special_tokens_map.json", "tokenizer.json", "tokenizer_config.json")

FILES = {
    # With the ONNX file in place of the original weights, it needs no PyTorch.
    "embed": {
        "embed/1/onnx/model.onnx": weights.minilm_onnx,
        **{f"embed/1/{name}": functools.partial(weights.minilm_setting, name) for name in SETTINGS},
    },
    "text": {
        "models/minilm/1/model.onnx": weights.minilm_onnx,
        "models/tokenizer/1/tokenizer.json": weights.minilm_tokenizer,
    },
    "image": {
        "image/models/resnet/1/model.onnx": weights.resnet_onnx,
        "image/models/top_labels/1/labels.txt": weights.resnet_labels,
    },
}
CALLS = {
    "embed": [
        """curl localhost:8000/v1/embeddings -d '{"model": "embed", "input": "The weather is lovely today."}'""",
        """curl localhost:8000/v2/models/fahrenheit/predict -d '{"celsius": 20}'""",
    ],
    "text": [
        """curl localhost:8000/v2/models/embed/generate -d '{"text": "The weather is lovely today."}'""",
        """curl localhost:8000/v2/models/fahrenheit/infer """
        """-d '{"inputs": [{"name": "celsius", "datatype": "FP32", "shape": [2, 1], "data": [20, 100]}]}'""",
    ],
    "image": [f"python {HERE / 'image/client.py'} photo.jpg --url localhost:8000"],
}


def place(source: Path, target: Path) -> None:
    """Not a symbolic link, which would dangle once the repository is mounted in a container."""
    if target.exists() and filecmp.cmp(source, target):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_suffix(".part")
    shutil.copy2(source, draft)
    draft.replace(target)


def address(flags: list[str]) -> str:
    """Where a server with these flags answers HTTP."""
    parser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    parser.add_argument("--host", default="localhost")
    parser.add_argument("--http-address")
    parser.add_argument("--http-port", default="8000")
    given, _ = parser.parse_known_args(flags)
    host = given.http_address or given.host
    if host in ("0.0.0.0", "::"):
        host = "localhost"
    # The system chooses port 0, and the server prints its choice.
    port = "PORT" if given.http_port == "0" else given.http_port
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", nargs="?", choices=FILES, default="text")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the flags that the server will get, for its address")
    arguments = parser.parse_args()
    example = arguments.example
    try:
        for target, fetch in FILES[example].items():
            place(fetch(), HERE / target)
    except weights.DownloadError as error:
        sys.exit(f"{error} This needs no download: despina serve {HERE / 'models/fahrenheit'}")
    calls = [call.replace("localhost:8000", address(arguments.flags)) for call in CALLS[example]]
    print("Once the server is ready, try this in another terminal:\n", *calls, sep="\n  ", end="\n\n")


if __name__ == "__main__":
    main()
