"""The two models, in each form that a contender needs."""

import functools
import hashlib
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.baseline import cache_folder
from benchmarks.method import BenchmarkError
from benchmarks.peers import environments
from benchmarks.peers.hosting import clean_environment
from examples import weights

INFINITY = "infinity-emb"


@dataclass(frozen=True)
class TextModel:
    id: str
    commit: str
    reranks: bool

    @property
    def name(self) -> str:
        return self.id.partition("/")[2]

    @property
    def pinned(self) -> str:
        return f"{self.id}@{self.commit}"

    @functools.cached_property
    def folder(self) -> Path:
        """As the libraries read it."""
        patterns = ["*.json", "vocab.txt", "model.safetensors"]
        return Path(snapshot_download(self.id, revision=self.commit, allow_patterns=patterns))

    @functools.cached_property
    def onnx_folder(self) -> Path:
        """It has the tokenizer, and `onnx_file` in both precisions."""
        if self.reranks:
            return _exported(self)
        patterns = ["*.json", "vocab.txt", "onnx/model.onnx", "onnx/model_quantized.onnx"]
        return Path(snapshot_download(weights.MINILM[0], revision=weights.MINILM[1], allow_patterns=patterns))

    def onnx_file(self, int8: bool) -> Path:
        return self.onnx_folder / "onnx" / ("model_quantized.onnx" if int8 else "model.onnx")


EMBEDDER = TextModel("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41", False)
RERANKER = TextModel("cross-encoder/ms-marco-MiniLM-L6-v2", "233902d25c440f23af6f7d6e94d2946bac0bee0a", True)
MODELS = {"embed": EMBEDDER, "rerank": RERANKER}


def _exported(model: TextModel) -> Path:
    script = Path(__file__).parents[1] / "apps/export_reranker.py"
    target = cache_folder() / f"reranker-{hashlib.sha256(script.read_bytes() + model.commit.encode()).hexdigest()[:12]}"
    if not target.exists():
        python = environments.install(INFINITY)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            command = [python, script, model.folder, draft := Path(folder, "model")]
            result = subprocess.run(command, env=clean_environment(Path(folder)), capture_output=True, text=True)
            if result.returncode:
                raise BenchmarkError(f"{model.id} could not be exported:\n{result.stderr[-4000:]}")
            shutil.move(draft, target)
    return target
