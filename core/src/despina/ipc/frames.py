"""The bytes that pass between the server and its child processes. Both ends run this file, so it needs no version.

A frame is two lengths, a header `(released blocks, messages)`, and a body that holds small tensors. The header has only
JSON's values, and bytes. It is written by `marshal`, which runs no code and takes a quarter of the time of `json`.
"""

import json
import marshal
import struct
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from despina.base.datatypes import BY_NAME, NAME_OF
from despina.base.errors import Code, ConfigError, Error, error_for
from despina.base.records import NO_PARAMETERS, Request, Response
from despina.base.tensors import DeviceTensor, from_raw, on_host, packing_work, to_raw
from despina.ipc import arena, long_texts
from despina.ipc.devices import DeviceCodec
from despina.ipc.previews import Preview

Message = tuple[Any, ...] | list[Any]
"""A kind, and then its fields."""

_PREFIX = struct.Struct("<IQ")
_PREFIX_SIZE, _read_prefix, _write_prefix = _PREFIX.size, _PREFIX.unpack_from, _PREFIX.pack
_ONE_STRING = "STRING"  # In place of a datatype: BYTES with one short element, which needs no length before it.
_ALIGNMENT = 16
_MAX_HEADER = 1 << 30
# The two ends may be different releases of Python, and all of them read this one.
_MARSHAL_VERSION = 2
_TEXT, _SCALARS = frozenset((str,)), frozenset((str, bool, int, float))
_PLAIN_REQUEST = Request("", "", {})
_DTYPES = {name: datatype.dtype for name, datatype in BY_NAME.items()}

RARE_FIELDS = (
    "priority",
    "timeout_us",
    "sequence_id",
    "sequence_start",
    "sequence_end",
    "cancelled",
    "preview_key",
)


class Splitter:
    """Cuts one socket's bytes into headers and bodies."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[Any, bytearray]]:
        buffer, frames = self._buffer, []
        buffer += data
        start, size = 0, len(buffer)
        while (header := start + _PREFIX_SIZE) <= size:
            header_size, body_size = _read_prefix(buffer, start)
            if header_size > _MAX_HEADER:
                raise ValueError(f"a frame declares a header of {header_size} bytes")
            body = header + header_size
            if body + body_size > size:
                break
            start = body + body_size
            frames.append((marshal.loads(buffer[header:body]), buffer[body:start]))
        del buffer[:start]
        return frames


class Codec:
    """One end's encoder and decoder. `pack_*` add to the body of the frame that `frame` then completes."""

    devices: DeviceCodec | None = None
    postpones = False
    """Whether long BYTES tensors are left for the channel to pack. See `long_texts`."""

    def __init__(self, outgoing: int = -1, incoming: int = -1) -> None:
        """Each is the descriptor of an arena. Without one, large tensors travel in the frame's body too."""
        self._writer = arena.ArenaWriter(outgoing, lambda: self._on_growth())
        self._reader = arena.ArenaReader(incoming, lambda: self._on_growth())
        self._on_growth: Callable[[], None] = lambda: None

    def watch_growth(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever either arena takes memory that `trim`, at this end or the other, can give back."""
        self._on_growth = callback

    def trim(self) -> bool:
        """Give back shared memory that has lain unused since the last call. Returns whether to call again later."""
        return self._writer.trim()

    def frame(self, messages: list[Message], body: bytearray | bytes = b"") -> bytes:
        """The messages are not checked: a numpy scalar would arrive as bytes. Pass others' values through `plain`."""
        reader = self._reader
        released = reader.take_released() if reader.released else ()
        try:
            header = marshal.dumps((released, messages), _MARSHAL_VERSION)
        except ValueError:
            reader.released.extend(released)
            if tensors := [entries[index].tensor for entries, index in long_texts.find(messages)]:
                raise long_texts.NotPacked(tensors) from None
            raise
        return _write_prefix(len(header), len(body)) + header + body

    def frame_with_texts(self, messages: list[Message], body: bytearray | bytes, raws: list[Any]) -> bytes:
        """For the messages that `frame` refused with `NotPacked`. `raws` are its tensors, packed."""
        body = bytearray(body)
        return self.frame(long_texts.complete(messages, body, raws, self._writer), body)

    def locate_texts(self, places: list[Any], body: bytearray) -> list[Any]:
        return long_texts.locate(places, body, self._reader)

    def release(self, offsets: list[int]) -> None:
        for offset in offsets:
            self._writer.release(offset)

    def close(self) -> None:
        """The other end has gone. Its shared memory must not wait for the cycle collector, which seldom runs."""
        self._writer.close()
        self._reader.close()

    @property
    def blocks_filled(self) -> int:
        """How many tensors have gone into shared memory so far, or are about to."""
        return self._writer.filled

    def pack_request(self, request: Request, body: bytearray, on_device: bool = True) -> list[Any]:
        """`on_device` is whether the other end takes inputs in GPU memory."""
        rare = None
        if (
            request.sequence_id != 0  # An empty string must not arrive as 0.
            or request.timeout_us
            or request.priority
            or request.sequence_start
            or request.sequence_end
            or request.cancelled
            or request.preview_key
        ):
            rare = _json_dict(
                {name: it for name in RARE_FIELDS if (it := getattr(request, name)) != getattr(_PLAIN_REQUEST, name)}
            )
        # The tensors come last, so that a refusal leaves no block lent.
        return [
            str(request.model),
            str(request.version),
            str(request.id),
            str(request.trace),
            _json_dict(request.parameters) if request.parameters else None,
            tuple(map(str, request.outputs)),
            request.rows,
            bool(request.streaming),
            rare,
            bool(request.keep_on_device),
            self._pack(request.inputs, body, on_device),
        ]

    def unpack_request(self, packed: list[Any], body: bytearray) -> Request:
        model, version, id, trace, parameters, outputs, rows, streaming, rare, keep_on_device, tensors = packed
        request = Request(model, version, self._unpack(tensors, body))
        request.id, request.outputs, request.rows, request.streaming = id, tuple(outputs), rows, streaming
        if trace:
            request.trace = trace
        if parameters:
            request.parameters = parameters
        if keep_on_device:
            request.keep_on_device = True
        if rare:
            vars(request).update(rare)
        return request

    def pack_response(self, response: Response, body: bytearray) -> list[Any]:
        parameters = _json_dict(response.parameters) if response.parameters else None
        error = response.error and pack_error(response.error)
        return [self._pack(response.outputs, body), parameters, bool(response.final), error]

    def unpack_response(self, packed: list[Any], body: bytearray) -> Response:
        outputs, parameters, final, error = packed
        return Response(self._unpack(outputs, body), parameters or NO_PARAMETERS, final, error and unpack_error(error))

    def _pack(self, tensors: Mapping[str, Any], body: bytearray, on_device: bool = True) -> list[Any]:
        packed: list[Any] = []
        for name, tensor in tensors.items():
            raw: bytes | memoryview
            if type(tensor) is np.ndarray and tensor.nbytes < arena.THRESHOLD and not tensor.dtype.hasobject:
                raw = tensor.tobytes()
            elif type(tensor) is np.ndarray and tensor.size == 1 and len(raw := tensor.item()) < arena.THRESHOLD:
                packed.append((str(name), _ONE_STRING, tensor.shape, False, len(body), len(raw)))
                body += raw
                continue
            else:
                if type(tensor) is not np.ndarray:
                    if type(tensor) is Preview:
                        tensor = tensor.latest()
                    if on_device and (place := self._place(tensor)):
                        packed.append((str(name), NAME_OF[tensor.dtype], tuple(map(int, tensor.shape)), place, 0, 0))
                        continue
                    tensor = on_host(tensor)
                elif tensor.dtype.hasobject and self.postpones and packing_work(tensor):
                    packed.append(long_texts.LongText(str(name), tensor))
                    self._writer.filled += 1
                    continue
                # The arena takes a strided array as it is, which saves making it contiguous first.
                data = np.frombuffer(to_raw(tensor), np.uint8) if tensor.dtype.hasobject else tensor
                if (offset := self._writer.put(data)) is not None:
                    packed.append((str(name), NAME_OF[tensor.dtype], tensor.shape, True, offset, data.nbytes))
                    continue
                raw = to_raw(data)
            if gap := -len(body) % _ALIGNMENT:
                body += bytes(gap)
            packed.append((str(name), NAME_OF[tensor.dtype], tensor.shape, False, len(body), len(raw)))
            body += raw
        return packed

    def _place(self, tensor: object) -> list[Any] | dict[int, str] | None:
        if isinstance(tensor, Preview):
            return {tensor.key: tensor.name}
        return self.devices.pack(tensor) if self.devices is not None and isinstance(tensor, DeviceTensor) else None

    def _unpack(self, packed: list[Any], body: bytearray) -> dict[str, Any]:
        tensors: dict[str, Any] = {}
        for name, datatype, shape, shared, offset, size in packed:
            if shared:
                if shared is True:
                    tensors[name] = from_raw(self._reader.view(offset, size), _DTYPES[datatype], shape)
                elif type(shared) is dict:
                    ((key, output),) = shared.items()
                    tensors[name] = Preview(key, output, _DTYPES[datatype], shape)
                elif self.devices is None:
                    raise ValueError("a frame names a device tensor, which this channel does not carry")
                else:
                    tensors[name] = self.devices.unpack(shared, _DTYPES[datatype], shape)
            elif datatype == _ONE_STRING:
                tensors[name] = np.array(bytes(body[offset : offset + size]), object).reshape(shape)
            elif datatype == long_texts.KIND:
                tensors[name] = cast(long_texts.Body, body).texts[offset]
            elif datatype == "BYTES":
                tensors[name] = from_raw(memoryview(body)[offset : offset + size], _DTYPES[datatype], shape)
            else:
                tensors[name] = np.ndarray(shape, _DTYPES[datatype], body, offset)
        return tensors


def _json_dict(values: Mapping[str, Any]) -> Any:
    """The same as `json_data`, but quick for the usual mapping of names to scalars."""
    if _SCALARS.issuperset(map(type, values.values())) and _TEXT.issuperset(map(type, values)):
        return dict(values)
    return json_data(values)


def plain(value: Any, scalars: frozenset[type] = _SCALARS | {bytes}) -> Any:
    """The value in exactly the built-in types: JSON's, and bytes. Raises `TypeError` if it holds anything else."""
    try:
        return _converted(value, scalars)
    except RecursionError:
        raise TypeError("it contains itself, or is nested too deeply") from None


def json_data(value: Any) -> Any:
    """`plain` for a value that clients may get as JSON, so it refuses bytes too."""
    return plain(value, _SCALARS)


def _converted(value: Any, scalars: frozenset[type]) -> Any:
    if value is None or type(value) in scalars:
        return value
    if isinstance(value, Mapping):
        return {_converted_key(key): _converted(item, scalars) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_converted(item, scalars) for item in value]
    if isinstance(value, str):
        return str.__str__(value)  # `str()` of an enum's member would be its name.
    for kind in (int, float):
        if isinstance(value, kind):
            return kind(value)
    raise TypeError(f"a value of type {type(value).__name__} is not plain data")


def _converted_key(key: Any) -> str:
    """As in JSON, a key that is a number becomes text."""
    key = _converted(key, _SCALARS)
    if isinstance(key, list):
        raise TypeError("a key cannot be a tuple")
    return key if isinstance(key, str) else json.dumps(key)


def pack_error(error: Error | None) -> list[Any] | None:
    return None if error is None else [error.code.value, str(error.message), getattr(error, "field", None)]


def unpack_error(packed: list[Any] | None) -> Error | None:
    if packed is None:
        return None
    code, message, field = packed
    return error_for(Code(code), message) if field is None else ConfigError(message, field)
