"""The models of the GPU benchmark, and each runtime called as directly as it allows."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from benchmarks import workloads
from benchmarks.method import BenchmarkError

MAX_ROWS = 64
DISTINCT_ROWS = 16

Direct = Callable[[NDArray[Any]], NDArray[Any]]


@dataclass(frozen=True)
class Step:
    """A model from `x` to `y`."""

    files: Mapping[str, bytes | Path]
    config: str


@dataclass(frozen=True)
class Subject:
    files: Mapping[str, bytes | Path]
    config: str
    input: str
    rows: NDArray[Any]
    """The inputs that are sent, one in each request."""
    open: Callable[[], Direct]
    """Makes a function for one thread to call."""
    steps: Sequence[Step] = ()
    """The same work as the steps of an ensemble."""


def _noise(dims: Sequence[int]) -> NDArray[np.float32]:
    return np.random.default_rng(1).standard_normal((DISTINCT_ROWS, *dims), np.float32)


class Network:
    """An MLP over each of a row's tokens. At full size a row costs 6.4 GFLOP, about as much as ResNet-50, in 16 KB."""

    def __init__(self, small: bool) -> None:
        tokens, width = (2, 32) if small else (256, 2048)
        self.layers = workloads.layers((16, *[width] * 4, 8))
        self.dims, self.output_dims = (tokens, 16), (tokens, 8)

    def onnx(self) -> bytes:
        nodes, weights, source = [], [], "x"
        for n, (weight, bias) in enumerate(self.layers):
            if n:
                nodes.append(helper.make_node("Relu", [source], [source := f"relu{n}"]))
            nodes.append(helper.make_node("MatMul", [source, f"w{n}"], [f"product{n}"]))
            source = "y" if n == len(self.layers) - 1 else f"sum{n}"
            nodes.append(helper.make_node("Add", [f"product{n}", f"b{n}"], [source]))
            weights += [numpy_helper.from_array(weight.T, f"w{n}"), numpy_helper.from_array(bias, f"b{n}")]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", *self.dims])
        y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", *self.output_dims])
        graph = helper.make_graph(nodes, "network", [x], [y], weights)
        return bytes(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString()
        )

    def subject(self, files: Mapping[str, bytes | Path], opener: Callable[[], Direct]) -> Subject:
        config = workloads.tensor("input", "x", self.dims) + workloads.tensor("output", "y", self.output_dims)
        return Subject(files, config, "x", _noise(self.dims), opener)


def _onnxruntime(folder: Path, gpu: bool, small: bool) -> Subject:
    import onnxruntime

    network = Network(small)
    model, provider = network.onnx(), "CUDAExecutionProvider" if gpu else "CPUExecutionProvider"
    if provider not in onnxruntime.get_available_providers():
        raise BenchmarkError("the CPU build of ONNX Runtime is installed; install './backends/onnxruntime[gpu]'")
    if gpu:
        onnxruntime.preload_dlls()

    def opener() -> Direct:
        session = onnxruntime.InferenceSession(model, providers=[provider])
        if session.get_providers()[0] != provider:
            raise BenchmarkError("ONNX Runtime fell back to the CPU")
        return lambda x: session.run(["y"], {"x": x})[0]

    return network.subject({"1/model.onnx": model}, opener)


def _pytorch(folder: Path, gpu: bool, network: Any, rows: NDArray[Any], staged: bool = False) -> Subject:
    """With `staged`, each of the network's children is also a step of an ensemble."""
    import torch

    if gpu and not torch.cuda.is_available():
        raise BenchmarkError("the installed PyTorch has no CUDA support")
    device = "cuda:0" if gpu else "cpu"

    def save(module: Any, x: torch.Tensor, file: Path) -> tuple[Step, torch.Tensor]:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.jit.save(torch.jit.script(module.eval()), file)
            y = module(x)
        config = workloads.tensor("input", "x", x.shape[1:], "FP32" if x.is_floating_point() else "INT64")
        return Step({"1/model.pt": file}, config + workloads.tensor("output", "y", y.shape[1:])), y

    def opener() -> Direct:
        with warnings.catch_warnings(action="ignore"):
            module = torch.jit.load(folder / "model.pt", device)  # type: ignore[no-untyped-call]
        stream = torch.cuda.Stream() if gpu else None  # type: ignore[no-untyped-call]

        def direct(x: NDArray[Any]) -> Any:
            with torch.inference_mode(), torch.cuda.stream(stream):
                return module(torch.from_numpy(x).to(device)).cpu().numpy()

        return direct

    x, steps = torch.from_numpy(rows[:1]), []
    whole, _ = save(network, x, folder / "model.pt")
    for number, stage in enumerate(network.children() if staged else ()):
        step, x = save(stage, x, folder / f"step{number}.pt")
        steps.append(step)
    return Subject(whole.files, whole.config, "x", rows, opener, steps)


def _resnet(folder: Path, gpu: bool, small: bool) -> Subject:
    import torch

    from benchmarks.gpu_networks import resnet

    torch.manual_seed(0)
    network, side = (resnet(4, (1, 1)), 32) if small else (resnet(64, (3, 4, 6, 3)), 224)
    # Each picture has a colour of its own, since a network averages noise away.
    random = np.random.default_rng(0)
    colours, noise = (random.random((DISTINCT_ROWS, 3, size, size), np.float32) for size in (1, side))
    return _pytorch(folder, gpu, network, 0.8 * colours + 0.2 * noise, staged=True)


def _bert(folder: Path, gpu: bool, small: bool) -> Subject:
    import torch

    from benchmarks.gpu_networks import VOCABULARY, Bert

    torch.manual_seed(0)
    tokens, *size = (8, 16, 2, 1) if small else (128, 768, 12, 12)
    rows = np.random.default_rng(0).integers(VOCABULARY, size=(DISTINCT_ROWS, tokens))
    return _pytorch(folder, gpu, Bert(tokens, *size), rows)


def _tensorrt(folder: Path, gpu: bool, small: bool) -> Subject:
    from despina_tensorrt import cuda
    from despina_tensorrt.library import library

    network, device, trt, logger = Network(small), cuda.gpu(0), library().trt, library().logger
    (source := folder / "model.onnx").write_bytes(network.onnx())
    with device.current():
        builder = trt.Builder(logger)
        graph = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(graph, logger)
        config, profile = builder.create_builder_config(), builder.create_optimization_profile()
        profile.set_shape("x", *((rows, *network.dims) for rows in (1, MAX_ROWS, MAX_ROWS)))
        config.add_optimization_profile(profile)
        plan = builder.build_serialized_network(graph, config) if parser.parse_from_file(str(source)) else None
        if plan is None:
            raise BenchmarkError(f"TensorRT could not build the engine: {library().reason()}")
        engine = trt.Runtime(logger).deserialize_cuda_engine(plan)

    def opener() -> Direct:
        with device.current():
            context = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
            scratch = cuda.DeviceBuffer()
            context.set_device_memory(scratch.reserve(engine.device_memory_size_v2), scratch.capacity)
            stream, host, memory = cuda.Stream(spin=True), cuda.PinnedBuffer(), cuda.DeviceBuffer()
            size = 4 * MAX_ROWS * int(np.prod(network.dims))
            host.reserve(size)
            context.set_tensor_address("x", memory.reserve(2 * size))
            context.set_tensor_address("y", memory.address + size)

        def direct(x: NDArray[Any]) -> NDArray[Any]:
            y = host.array((len(x), *network.output_dims), x.dtype)
            host.array(x.shape, x.dtype)[...] = x
            with device.current():
                stream.copy(memory.address, host.address, x.nbytes)
                if not (context.set_input_shape("x", x.shape) and context.execute_async_v3(stream.handle)):
                    raise BenchmarkError("TensorRT could not run the engine")
                stream.copy(host.address, memory.address + size, y.nbytes)
                stream.wait()
            return y.copy()

        return direct

    return network.subject({"1/model.plan": bytes(plan)}, opener)


def _fil(folder: Path, gpu: bool, small: bool) -> Subject:
    """500 trees of depth 8 on 100 features. Without a GPU, XGBoost's predictor stands in for nvforest's."""
    import xgboost

    random = np.random.default_rng(0)
    # Labels of pure noise keep every tree at its full depth.
    data = xgboost.DMatrix(random.standard_normal((8192, 100), np.float32), random.integers(2, size=8192))
    settings = {"objective": "binary:logistic", "max_depth": 8, "eta": 0.5 if small else 0.01}
    booster = xgboost.train(settings, data, 5 if small else 500)
    booster.save_model(file := folder / "xgboost.ubj")

    def opener() -> Direct:
        if not gpu:
            return lambda x: booster.inplace_predict(x, validate_features=False)
        import cupy
        import nvforest
        import treelite

        model = nvforest.load_from_treelite_model(treelite.frontend.load_xgboost_model(file), device="gpu", device_id=0)
        return lambda x: cupy.asnumpy(model.predict_proba(x))[:, -1]

    config = workloads.tensor("input", "input__0", [100]) + workloads.tensor("output", "output__0", [1])
    return Subject({"1/xgboost.ubj": file}, config, "input__0", _noise([100]), opener)


# For each backend, what makes its models from a folder, whether there is a GPU, and whether they are to be small.
RUNTIMES: Mapping[str, Mapping[str, Callable[[Path, bool, bool], Subject]]] = {
    "pytorch": {"ResNet-50": _resnet, "BERT-base": _bert},
    "onnxruntime": {"MLP": _onnxruntime},
    "tensorrt": {"MLP": _tensorrt},
    "fil": {"Forest": _fil},
}
