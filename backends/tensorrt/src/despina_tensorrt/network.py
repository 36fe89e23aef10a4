"""An ONNX file as TensorRT's parser reads it, in the precision that the config asks for."""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from despina.backend import InvalidArgument
from despina_tensorrt.fp16 import write_in_fp16
from despina_tensorrt.library import library


class Input(NamedTuple):
    shape: tuple[int, ...]
    is_shape_tensor: bool


class Network:
    """Making one holds the GIL for seconds, since its builder loads TensorRT's kernels. A cached plan needs none."""

    def __init__(self, file: Path, precision: str) -> None:
        trt, logger = library().trt, library().logger
        lowered = precision in ("FP16", "BF16")
        self.strongly_typed = not lowered or library().release >= (11,)
        """Whether the file's types hold. Otherwise the builder may choose among those that its flags allow."""
        self.builder: Any = trt.Builder(logger)
        flags = self.strongly_typed << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.native: Any = self.builder.create_network(flags)
        # The parser owns the weights, so it must outlive the build.
        self._parser = parser = trt.OnnxParser(self.native, logger)
        with tempfile.TemporaryDirectory(prefix="despina-") as folder:
            source = write_in_fp16(file, Path(folder)) if lowered and self.strongly_typed else file
            if not parser.parse_from_file(str(source)):
                logged = library().reason()
                reasons = " ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
                raise InvalidArgument(f"TensorRT cannot read {file}: {' '.join(reasons.split()) or logged}")
        tensors = map(self.native.get_input, range(self.native.num_inputs))
        self.inputs = {each.name: Input(tuple(each.shape), bool(each.is_shape_tensor)) for each in tensors}

    @property
    def quantized(self) -> bool:
        layers = map(self.native.get_layer, range(self.native.num_layers))
        return any(layer.type == library().trt.LayerType.DEQUANTIZE for layer in layers)
