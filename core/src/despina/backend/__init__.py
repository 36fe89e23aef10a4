"""All that a backend needs. Imports only the standard library and numpy, and runs on Python 3.10."""

from despina.backend.context import Context, Device
from despina.backend.failures import BatchError, BatchSplitter, is_shared
from despina.backend.images import IMAGE_FORMATS, open_image, to_8_bits
from despina.backend.metrics import Metric, Metrics
from despina.backend.model import Model, Request, RequestModel
from despina.backend.names import Feature, Names
from despina.backend.numpy1 import numpy_advice
from despina.backend.rows import RowHints
from despina.backend.signature import TensorSpec, complete_config
from despina.backend.stream_model import StreamModel
from despina.backend.tensor_model import TensorModel
from despina.base.client import Call, Client
from despina.base.cuda.tensor import CudaTensor
from despina.base.datatypes import BFLOAT16, Array, datatype_of, from_bfloat16, numpy_dtype, to_bfloat16
from despina.base.dlpack import DLTensor
from despina.base.errors import (
    Cancelled,
    Code,
    ConfigError,
    Error,
    InvalidArgument,
    NotFound,
    Unavailable,
    Unsupported,
    quote,
    suggest,
)
from despina.base.records import Response
from despina.base.tensors import DeviceTensor, Tensor, as_tensor, on_host
from despina.base.text import read_text

__all__ = [
    "BFLOAT16",
    "IMAGE_FORMATS",
    "Array",
    "BatchError",
    "BatchSplitter",
    "Call",
    "Cancelled",
    "Client",
    "Code",
    "ConfigError",
    "Context",
    "CudaTensor",
    "DLTensor",
    "Device",
    "DeviceTensor",
    "Error",
    "Feature",
    "InvalidArgument",
    "Metric",
    "Metrics",
    "Model",
    "Names",
    "NotFound",
    "Request",
    "RequestModel",
    "Response",
    "RowHints",
    "StreamModel",
    "Tensor",
    "TensorModel",
    "TensorSpec",
    "Unavailable",
    "Unsupported",
    "as_tensor",
    "complete_config",
    "datatype_of",
    "from_bfloat16",
    "is_shared",
    "numpy_advice",
    "numpy_dtype",
    "on_host",
    "open_image",
    "quote",
    "read_text",
    "suggest",
    "to_8_bits",
    "to_bfloat16",
]
