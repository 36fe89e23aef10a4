"""Bodies of the predict routes, for models with features, pictures and files: a line of JSON, then the body.

The line has the model, the query and the content type. Whatever is accepted must suit the model's inputs.
"""

import base64
import io
import json
import warnings

from PIL import Image
from stress.fuzz.mutations import change_json, change_tokens

from despina.base.errors import InvalidArgument
from despina.base.shapes import fits
from despina_predict.codec import Codec
from despina_predict.query import read_query
from despina_predict.rows import Decoding

FEATURES = [{"name": "age"}, {"name": "My plan", "categories": ["basic", "é"]}, {"name": "tier", "categories": [1, 5]}]
ENCODINGS = {"document": {"encoding": "json"}, "upload": {"encoding": "file"}, "text": {"encoding": "text"}}
# Each model returns its inputs: their datatypes and shapes, and its properties.
MODELS = {
    "table": ({"x": ("FP32", [3])}, {"features": {"x": FEATURES}, "labels": {"x": ["a", "b", "c"]}}),
    "picture": ({"x": ("FP16", [3, 4, 4])}, {}),
    "grey": ({"x": ("UINT8", [-1, -1])}, {}),
    "note": ({"text": ("BYTES", [1])}, {"plain": {"inputs": ENCODINGS, "outputs": ENCODINGS}}),
    "mixed": (
        {"document": ("BYTES", [1]), "upload": ("BYTES", [1]), "text": ("BYTES", [-1]), "n": ("INT8", [2])},
        {"plain": {"inputs": ENCODINGS, "outputs": ENCODINGS}},
    ),
}
FORM = "multipart/form-data; boundary=b"
TOKENS = [b"\r\n", b"--b", b"--b--", b"; filename=", b'""', b"=", b"&", b"%", b"%ff", b"[", b"NaN", b"1,5", b"1e999"]
LIMIT = 1 << 20

warnings.simplefilter("ignore")  # Pillow's, of damaged files.
Image.init()


def description(tensors, properties):
    listed = [{"name": name, "datatype": kind, "shape": [-1, *dims]} for name, (kind, dims) in tensors.items()]
    metadata = {"inputs": listed, "outputs": listed, "properties": properties}
    return {"signature": "s", "metadata": metadata, "config": {"max_batch_size": 2}}


def picture(kind, mode="RGB"):
    Image.radial_gradient("L").resize((5, 3)).convert(mode).save(file := io.BytesIO(), kind)
    return file.getvalue()


def form(**parts):
    """Bytes are an upload."""
    body = b""
    for name, value in parts.items():
        upload = '; filename="a"' if isinstance(value, bytes) else ""
        body += f'--b\r\nContent-Disposition: form-data; name="{name}"{upload}\r\n\r\n'.encode()
        body += (value if upload else value.encode()) + b"\r\n"
    return body + b"--b--\r\n"


def request(model, body, content_type="", query="", v1=False):
    head = {"model": model, "type": content_type, "query": query, "v1": v1}
    return json.dumps(head).encode() + b"\n" + (body if isinstance(body, bytes) else json.dumps(body).encode())


def seeds():
    row = {"age": 4.5, "my_plan": "é", "tier": 5}
    yield request("table", [row, {"x": [None, "basic", 1]}, [1, None, None]], query="top=2&nan=text")
    yield request("table", {"inputs": {name: [value] * 3 for name, value in row.items()}}, v1=True)
    yield request("table", b"age=1e3&My+plan=%C3%A9&tier=5", "application/x-www-form-urlencoded", "outputs=x&top=0")
    for kind in ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF"):
        yield request("picture", picture(kind), "image/any", "pixels=-1..1")
    yield request("grey", form(x=picture("PNG", "I;16")), FORM)
    yield request("grey", {"instances": [{"b64": base64.b64encode(picture("GIF", "P")).decode()}, [[1, 2]]]}, v1=True)
    yield request("note", "café".encode("utf-16"), "text/plain; charset=utf-16", "files=text&parameters.a=1")
    yield request("mixed", {"document": {"a": [1]}, "upload": "data:,a%20b", "text": ["a", ""], "n": [1, -2]})
    yield request("mixed", form(document="TRUE", upload=b"\xff", text="a", n="[1, 2]"), FORM, "sequence_id=a")


def mutate(data, chance):
    head, _, body = data.partition(b"\n")
    if chance.random() < 0.15:
        head = change_tokens(head, chance, TOKENS) or head
    elif body[:1] in (b"{", b"["):
        body = change_json(body, chance) or body
    elif body.isascii() or body.startswith(b"--b"):
        body = change_tokens(body, chance, TOKENS) or body
    else:
        at = chance.randrange(len(body))
        body = body[:at] + chance.randbytes(1) + body[at + 1 :]
    return head + b"\n" + body


def check(data):
    line, _, body = data.partition(b"\n")
    try:
        head = json.loads(line)
        model, v1 = description(*MODELS[head["model"]]), bool(head["v1"])
        content_type, query_text = head["type"].encode("latin-1").decode("latin-1"), head["query"].encode()
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        return "no request"
    try:
        query = read_query(query_text, v1=v1)
        codec = Codec("m", model, query.style)
        decoding = Decoding(LIMIT, query.pixels)
        decoded = codec.decode(body, content_type, decoding, one_by_one=False, hung_up=lambda: False)
    except InvalidArgument as error:
        error.message.encode()
        return "refused"
    for rows, tensors in decoded.batches:
        assert tensors.keys() == codec.model.inputs.keys()
        for name, tensor in tensors.items():
            slot = codec.model.inputs[name]
            assert tensor.dtype == slot.dtype and fits(tensor.shape, (rows, *slot.dims))
            assert not tensor.dtype.hasobject or all(type(each) is bytes for each in tensor.flat)
    json.loads(codec.encode(decoded.envelope, decoded.batches), parse_constant=lambda word: 1 / 0)
    return "accepted"
