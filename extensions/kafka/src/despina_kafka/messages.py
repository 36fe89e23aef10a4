"""What a message asks for, and the record that answers it. Nothing here talks to a broker."""

import abc
from collections.abc import Mapping, Sequence

import orjson

from despina.plugins.errors import Error, InvalidArgument, quote
from despina.plugins.gateway import DESCRIPTION, Gateway, ModelDescription, Request, Response
from despina.plugins.inference import HEAVY, LIGHT, PLAIN, decode_json, encode_json, text_weight
from despina.plugins.tasks import offload
from despina_predict.answers import Style
from despina_predict.bodies import Envelope
from despina_predict.codec import Codec, Codecs, Decoded
from despina_predict.model import Tensors
from despina_predict.rows import Decoding, size_of

Headers = list[tuple[str, str | bytes | None]]
Record = tuple[bytes | None, bytes | None, Headers]
"""A message's key, value and headers."""

_LONGEST_NAME = 255
_LIGHT_ROW = 8 << 10  # Bytes of a plain row, or of its outputs, that take well under a millisecond.
_LIGHT_LIST = 1 << 10  # The same for a value that may have a row in every other byte.
_JSON = b"application/json"
_FEW = HEAVY // 32  # Numbers that cannot make a heavy text.
_STYLE = Style()


class Parser:
    """Chooses each message's model and form from its headers, and from the flags where those say nothing."""

    def __init__(self, gateway: Gateway, *, model: str, format: str, server: str, max_size: int) -> None:
        """`server` is the name that answers carry, and `max_size` the most bytes of a message, also as tensors."""
        self.gateway = gateway
        self.codecs = Codecs()
        self.decoding = Decoding(max_size)
        self.cloud_event: Headers = [
            ("Ce-Specversion", b"0.3"),
            ("Ce-Type", b"io.seldon.serving.inference.response"),
            ("Ce-Source", f"io.seldon.serving.deployment.{server}".encode()),
            ("Ce-Inferenceservicename", server.encode()),
        ]
        self._model = model
        self._default = V2Inference if format == "v2" else PlainInference

    def parse(
        self, key: bytes | None, value: bytes | None, headers: Sequence[tuple[str, bytes | None]], origin: str
    ) -> "Inference":
        """Raises for a message that can never succeed. Its value is read later. `origin` is its id if it has none."""
        if not value:
            raise InvalidArgument("the message has no value")
        if len(value) > self.decoding.limit:
            raise InvalidArgument(f"the message has {len(value)} bytes; --http-max-input-size is {self.decoding.limit}")
        fields = dict(headers)
        kind: type[Inference]
        if model := fields.get("mlserver-model"):
            kind, version = V2Inference, fields.get("mlserver-version")
            if (method := fields.get("mlserver-method")) and method != b"infer":
                raise InvalidArgument(f"the header mlserver-method is {quote(method)}, and only 'infer' is served")
        else:
            kind, model, version = self._default, fields.get("despina-model"), fields.get("despina-version")
        name = _name(model) if model else self._model
        if not name:
            raise InvalidArgument("it names no model: add the header despina-model or mlserver-model, or --kafka-model")
        return kind(self, name, _name(version) if version else "", key, value, fields, origin)


def _name(value: bytes) -> str:
    try:
        if len(value) <= _LONGEST_NAME:
            return value.decode()
    except UnicodeDecodeError:
        pass
    raise InvalidArgument(f"a header has {quote(value)}, which is not the name of a model or a version")


class Inference(abc.ABC):
    """One message on its way to an answer. It makes one request at a time, and a new one for each attempt."""

    def __init__(
        self,
        parser: Parser,
        model: str,
        version: str,
        key: bytes | None,
        value: bytes,
        fields: Mapping[str, bytes | None],
        origin: str,
    ) -> None:
        self.parser = parser
        self.model, self.version = model, version
        self.key, self.value, self.fields = key, value, fields
        self.origin = origin

    @abc.abstractmethod
    def request(self) -> Request | None:
        """The next request, or None if that takes `request_slowly`."""

    @abc.abstractmethod
    async def request_slowly(self) -> Request:
        """The same, where a thread or a model's description has to be waited for."""

    @abc.abstractmethod
    def keep(self, response: Response) -> int | None:
        """Take a success. Returns None if another request is due, or else the work of `answer`: 0 if it is quick."""

    @abc.abstractmethod
    def answer(self) -> Record:
        """Any thread may call it."""

    def adapt(self, failure: Response) -> bool:
        """Returns whether the failure says only that the model has changed, so that the next request will suit it."""
        return False


class V2Inference(Inference):
    """The JSON of the `infer` route, in and out, with MLServer's keys and headers."""

    _response: Response

    def request(self) -> Request | None:
        return self._decode() if len(self.value) <= LIGHT else None

    async def request_slowly(self) -> Request:
        return await offload(len(self.value), self._decode, owner=self.model)

    def _decode(self) -> Request:
        request, _ = decode_json(self.model, self.version, self.value, None)
        if request.shared_memory is not None:
            raise InvalidArgument("a Kafka message cannot use shared memory")
        request.timeout_us = 0  # Nobody is waiting, and a message that always timed out would block its partition.
        request.id = self.key.decode(errors="backslashreplace") if self.key else request.id or self.origin
        return request

    def keep(self, response: Response) -> int | None:
        self._response = response
        size = 0
        for tensor in response.outputs.values():
            size += _FEW + 1 if tensor.dtype.hasobject else tensor.size
        if size > _FEW and (weight := text_weight(response, numbers=True)) > HEAVY:
            return weight
        return 0

    def answer(self) -> Record:
        response = self._response
        id, model = response.id.encode(), response.model.encode()
        headers: Headers = [
            ("Ce-Id", id),
            ("Ce-Requestid", id),
            ("Ce-Modelid", model),
            ("Ce-Endpoint", model),
            *self.parser.cloud_event,
        ]
        return id if self.key is None else self.key, encode_json(response, PLAIN)[0], headers


class PlainInference(Inference):
    """A body of the `predict` route, and its answer. The batches of a long list run one after another.

    It starts with the codec that was last right. Its requests carry that codec's signature, and a version with other
    inputs or outputs refuses them, with its own description.
    """

    _codec: Codec
    _decoded: Decoded | None = None
    """None for the usual message, which is one small row."""
    _results: list[tuple[int, Tensors]]
    """The number of rows and the outputs of each batch so far."""
    _output_size = 0
    _answered_by = ""
    _pinned = ""
    """The version that refused a signature. The next attempt goes there, or a canary could refuse every one."""

    def request(self) -> Request | None:
        if self._decoded is not None:
            return self._next_batch()
        codec, value = self.parser.codecs.get((self.model, self.version, _STYLE)), self.value
        if codec is None or self._pinned or len(value) > _LIGHT_ROW or codec.reader.takes_images:
            return None
        self._codec, self._results, self._output_size = codec, [], 0
        try:
            if value[:1] == b"{" and self.fields.get("content-type", _JSON) == _JSON:
                return self._request(codec.reader.read(orjson.loads(value), self.parser.decoding))
            if len(value) <= _LIGHT_LIST:
                self._decoded = self._decode()
                return self._next_batch()
        except (orjson.JSONDecodeError, Error, RecursionError):
            pass  # The slow way takes more, and first makes sure that the codec is up to date.
        return None

    async def request_slowly(self) -> Request:
        description = await self.parser.gateway.call(ModelDescription(self.model, self._pinned or self.version))
        self._codec = self.parser.codecs.learn((self.model, self.version, _STYLE), description)
        if len(self.value) > _LIGHT_LIST or self._codec.reader.takes_images:
            self._decoded = await offload(len(self.value), self._decode, owner=self.model)
        else:
            self._decoded = self._decode()
        self._results, self._output_size = [], 0
        return self._next_batch()

    def _decode(self) -> Decoded:
        content_type = (self.fields.get("content-type") or b"").decode("latin-1")
        decoding = self.parser.decoding
        decoded = self._codec.decode(self.value, content_type, decoding, one_by_one=False, hung_up=lambda: False)
        if not decoded.batches:
            raise InvalidArgument("the message is a list of no rows")
        return decoded

    def _next_batch(self) -> Request:
        assert self._decoded is not None
        return self._request(dict(self._decoded.batches[len(self._results)][1]))

    def _request(self, inputs: Tensors) -> Request:
        request = Request(self.model, self._pinned or self.version, inputs)
        request.signature = self._codec.signature
        request.id = self.key.decode(errors="backslashreplace") if self.key else self.origin
        return request

    def adapt(self, failure: Response) -> bool:
        if DESCRIPTION in failure.parameters:
            self._decoded, self._pinned = None, failure.version
            return True
        was_pinned, self._pinned = self._pinned, ""
        return bool(was_pinned) and not failure.model  # That version has gone.

    def keep(self, response: Response) -> int | None:
        self._answered_by = response.version
        self._output_size += size_of(response.outputs)
        if self._decoded is None:
            self._results.append((1, response.outputs))
        else:
            batches = self._decoded.batches
            self._results.append((batches[len(self._results)][0], response.outputs))
            if len(self._results) < len(batches):
                if self._output_size > self.parser.decoding.limit:
                    raise InvalidArgument("the list's outputs exceed --http-max-input-size; send fewer rows")
                return None
        return self._output_size if self._output_size > _LIGHT_ROW else 0

    def answer(self) -> Record:
        envelope = Envelope.OBJECT if self._decoded is None else self._decoded.envelope
        headers: Headers = [("despina-model", self.model), ("despina-version", self._answered_by)]
        return self.key, self._codec.encode(envelope, self._results), headers
