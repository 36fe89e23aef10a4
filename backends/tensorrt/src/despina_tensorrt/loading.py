"""Gets a model's engine onto a GPU: from a plan, or from an ONNX file through the cache of built plans."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from despina.backend import ConfigError, Context, InvalidArgument, NotFound
from despina_tensorrt import cuda
from despina_tensorrt.building import Recipe, accelerators
from despina_tensorrt.engine import BadPlan, Engine
from despina_tensorrt.library import library
from despina_tensorrt.network import Input
from despina_tensorrt.options import Options

CACHE_FORMAT = 2


def load_engine(context: Context, options: Options, rank: int = 0) -> Engine:
    gpu = cuda.gpu(options.gpus[rank])
    file = Path(f"{context.file}.rank{rank}") if options.per_rank_engines else context.file

    def load() -> Engine:
        if not file.exists():
            raise NotFound(f"{file} does not exist")
        with gpu.current():
            for path in options.plugins:
                library().load_plugin(path)
            return (_from_onnx if file.suffix == ".onnx" else _from_plan)(context, file, gpu, options)

    return context.shared(("tensorrt", file, gpu.index, options.dla_core), load)


def _from_plan(context: Context, file: Path, gpu: cuda.Gpu, options: Options) -> Engine:
    if accelerators(context):
        context.logger.warning("optimization.execution_accelerators has no effect on a plan, which is already built")
    try:
        return Engine(file.read_bytes(), gpu, options)
    except BadPlan as error:
        raise InvalidArgument(
            f"TensorRT {library().version} cannot load {file} on {gpu.name}: {error}; a plan runs only on the TensorRT "
            "version and kind of GPU that built it, so rebuild it, or supply model.onnx to have it built here"
        ) from None


def _from_onnx(context: Context, file: Path, gpu: cuda.Gpu, options: Options) -> Engine:
    if options.multi_device or options.dla_core is not None:
        raise ConfigError("an engine for several GPUs or for a DLA core must be supplied as a plan", "instance_group")
    file = file / "model.onnx" if file.is_dir() else file
    device = re.sub(r"[^\w.]+", "-", f"{gpu.name} sm{gpu.compute_capability}")
    folder = context.cache / "tensorrt" / f"v{CACHE_FORMAT}" / device / library().version
    files = _fingerprint(file, options)
    noted = _read_inputs(folder / f"{files}.json")
    recipe = Recipe(context, file, noted)
    if noted is None:
        with contextlib.suppress(OSError):
            _write(folder / f"{files}.json", json.dumps(recipe.inputs).encode())
    cached = folder / f"{files}-{hashlib.sha256(recipe.key.encode()).hexdigest()[:16]}.plan"
    with _exclusive(cached.with_suffix(".lock")):
        try:
            return Engine(cached.read_bytes(), gpu, options)
        except OSError:
            context.logger.info("building a TensorRT engine from %s for %s, which can take minutes", file, gpu.name)
        except BadPlan as error:
            context.logger.warning("building %s again, because its cached plan did not load: %s", file, error)
        plan, timings = recipe.build(_read_or_nothing(folder / "timings"))
        try:
            _write(cached, plan)
            _write(folder / "timings", timings)
        except OSError as error:
            context.logger.warning("the engine will be built at every start, because it cannot be cached: %s", error)
    return Engine(plan, gpu, options)


def _read_or_nothing(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""


def _read_inputs(path: Path) -> dict[str, Input] | None:
    try:
        noted = json.loads(_read_or_nothing(path))
        return {name: Input(tuple(shape), holds_shape) for name, (shape, holds_shape) in noted.items()}
    except (ValueError, TypeError, AttributeError):
        return None


def _write(path: Path, content: Any) -> None:
    """A reader, or another writer, sees the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _fingerprint(file: Path, options: Options) -> str:
    digest = hashlib.sha256(os.fsencode(file.name))
    # External weights can be any file beside the model.
    beside = sorted(Path(root, name) for root, _, names in os.walk(file.parent, followlinks=True) for name in names)
    for path in filter(Path.is_file, [*beside, *map(Path, options.plugins)]):
        content = hashlib.sha256()
        with path.open("rb") as stream:
            while block := stream.read(1 << 20):
                content.update(block)
        digest.update(os.fsencode(path.name) + content.digest())
    return digest.hexdigest()[:32]


@contextlib.contextmanager
def _exclusive(path: Path) -> Iterator[None]:
    """Workers and servers that want the same plan wait for one build. A read-only cache goes without."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield
