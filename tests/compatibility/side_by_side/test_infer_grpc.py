"""Inference over gRPC: single calls and streams."""

import base64

import grpc
import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side.asking import RawCall, Stream, flat, infer_call, output, tensor
from compatibility.side_by_side.models import CODES, DATATYPES, SAMPLES, A, B, packed

BARE_A, BARE_B = tensor("A", "INT32", [1, 4]), tensor("B", "INT32", [1, 4])
INVALID = "INVALID_ARGUMENT"
NO_DATA = "unable to find data"


def as_text(body):
    return base64.b64decode(body["raw_output_contents"][0])


def count(number, **fields):
    return infer_call("count", tensor("COUNT", "INT32", [1], [number]), **fields)


@pytest.mark.parametrize("datatype", DATATYPES)
def test_datatypes(both, datatype):
    values = SAMPLES[datatype]
    raw, shape = packed(datatype, values), [1, len(values)]
    both(infer_call("echo", tensor(datatype, datatype, shape), raw=[raw]), "OK")
    both(infer_call("echo", tensor(datatype, datatype, [1, 0]), raw=[b""]), "OK")
    short = known.TOO_FEW_STRINGS if datatype == "BYTES" else None
    both(infer_call("echo", tensor(datatype, datatype, [1, 9]), raw=[raw]), INVALID, short)
    if datatype not in ("FP16", "BF16"):
        both(infer_call("echo", tensor(datatype, datatype, shape, values)), "OK")
        both(infer_call("echo", tensor(datatype, datatype, [1, 9], values)), INVALID, short)


def test_contents(both):
    both(infer_call("echo", tensor("BYTES", "BYTES", [1, 1], [b"\xff\0"])), "OK")
    both(infer_call("echo", tensor("INT32", "INT32", [1, 0], [])), "OK")
    both(infer_call("echo", tensor("INT8", "INT8", [1, 1], [300])), INVALID, known.WRAPPED)
    both(infer_call("echo", tensor("FP32", "FP32", [1, 1]) | {"contents": {"int_contents": [1]}}), INVALID)
    both(infer_call("echo", tensor("FP16", "FP16", [1, 1]) | {"contents": {"fp32_contents": [1]}}), INVALID)
    both(infer_call("add", A, BARE_B, raw=[bytes(16)]), INVALID)
    both(infer_call("add", BARE_A, BARE_B), INVALID, known.worded(NO_DATA, known.SIZE_MISMATCH))
    both(infer_call("add", BARE_A, BARE_B, raw=[bytes(16)]), INVALID, known.worded(NO_DATA, "raw_input_contents has 1"))
    both(infer_call("add", BARE_A, BARE_B, raw=[bytes(16)] * 3), INVALID, known.SURPLUS_RAW)
    both(infer_call("add", A, BARE_B | {"datatype": "INT33"}), INVALID, known.worded(NO_DATA, "invalid datatype"))
    both(infer_call("add", A, B | {"shape": [1, -4]}), INVALID, known.worded("unexpected shape", "input 'B' has shape"))
    both(
        RawCall("/inference.GRPCInferenceService/ModelInfer", b"\xff\xff"),
        INVALID,
        known.mistake("Unable to parse request", "the message is not"),
    )


def test_envelope(both):
    both(infer_call("add", B, A, id="é 1"), "OK")
    both(infer_call("add", A, B, model_version="1", outputs=[output("SUM")]), "OK")
    both(infer_call("add", A, B, outputs=[output("SUM"), output("DIFFERENCE")]), "OK")
    both(infer_call("add", A, B, outputs=[output("SUM", classification=2)]), "OK")
    both(infer_call("add", A, B, outputs=[output("SUM", classification="2")]), INVALID, known.WRONG_PARAMETER)
    both(infer_call("add", A, B, outputs=[output("SUM", classification=-1)]), INVALID, known.WRONG_PARAMETER)
    both(infer_call("pipeline", A, B), "OK")
    for compression in (grpc.Compression.Gzip, grpc.Compression.Deflate):
        both(infer_call("echo", tensor("INT32", "INT32", [1, 9999], [7] * 9999), compression=compression), "OK")


@pytest.mark.parametrize("fields", [{}, {"id": "7"}])
def test_requests_that_do_not_fit_the_model(both, fields):
    both(infer_call("nothing", A, B, **fields), "NOT_FOUND")
    both(infer_call("", A, B, **fields), "NOT_FOUND")
    both(infer_call("add", A, B, model_version="2", **fields), "NOT_FOUND")
    both(infer_call("add", A, B, model_version="one", **fields), INVALID)
    both(count(1, **fields), "UNIMPLEMENTED")
    for inputs in (
        [A],
        [A, A, B],
        [A, B | {"name": "C"}],
        [A, B | {"datatype": "INT64"}],
        [A, B | {"shape": [1, 2, 2]}],
        [entry | {"shape": [5, 4], "data": [0] * 20} for entry in (A, B)],
    ):
        both(infer_call("add", *inputs, **fields), INVALID)
    both(infer_call("add", A, B, outputs=[output("PRODUCT")], **fields), INVALID)


def test_failing_models(both):
    for code, (_, status) in CODES.items():
        both(infer_call("probe", parameters={"fail": code}), status)
    both(infer_call("probe", parameters={"raise": "out of luck"}), "INTERNAL")
    both(infer_call("pipeline", A | {"data": [-1, 0, 0, 0]}, B), INVALID)


def test_parameters(both):
    def probe(**parameters):
        return infer_call("probe", parameters=parameters)

    both(probe(word="é", number=-3, flag=True), "OK")
    both(probe(fraction=0.5), "OK")
    both(probe(large={"uint64_param": 2**63}), "OK", known.wide_parameter("large"))
    both(probe(priority=1, timeout=10**9), "OK")
    both(probe(priority={"uint64_param": 1}), "OK")
    both(probe(sequence_id=5, sequence_start=True), "OK")
    both(probe(sequence_id="five", sequence_end=True), "OK")
    both(probe(sequence_id={"uint64_param": 2**63}), "OK", known.wide_parameter("sequence_id"))
    both(probe(binary_data_output=True), "OK", known.BINARY_KEY_IN_GRPC, view=as_text)
    both(infer_call("probe", metadata=[("x-tenant", "north"), ("x-other", "unseen")]), "OK")
    both(probe(triton_mine=1), INVALID)
    both(probe(mine={}), INVALID, known.worded("invalid value type", "parameter 'mine' has invalid type"))
    both(probe(priority=-1), INVALID, known.WRONG_PARAMETER)
    both(probe(priority="1"), INVALID, known.WRONG_PARAMETER)
    both(probe(timeout=0.5), INVALID, known.WRONG_PARAMETER)
    both(probe(sequence_start=1), INVALID, known.WRONG_PARAMETER)
    both(probe(sequence_id=True), INVALID, known.WRONG_PARAMETER)


def test_streams(both):
    marked = {"triton_enable_empty_final_response": True}
    both(Stream(), "OK")
    both(Stream(infer_call("add", A, B, id="1"), infer_call("probe", id="2"), infer_call("pipeline", A, B)), "OK")
    both(Stream(infer_call("add", A, B, parameters=marked)), "OK")
    for number in (0, 1, 3):
        both(Stream(count(number, id="1")), "OK")
        both(flat(Stream(count(number, id="1", parameters=marked))), "OK", known.versioned_flag(number))
    both(Stream(count(2, parameters={"last": True})), "OK")
    both(Stream(count(2, parameters={"last": True} | marked)), "OK")
    both(Stream(count(2, outputs=[output("NUMBER", classification=1)])), "OK")


def test_failures_in_streams(both):
    good = infer_call("add", A, B, id="2")
    for faulty in (
        infer_call("nothing", id="1"),
        infer_call("add", A),
        infer_call("add", BARE_A, BARE_B, raw=[b""] * 2),
    ):
        both(flat(Stream(faulty, good)), "OK", known.MARKED_REFUSAL)
    both(Stream(infer_call("probe", id="1", parameters={"fail": "INTERNAL"}), good), "OK")
    both(Stream(count(2, id="1", parameters={"fail": "INTERNAL"})), "OK")
    both(Stream(infer_call("nothing"), triton_grpc_error="true"), "NOT_FOUND", known.refusal_ends_stream("NOT_FOUND"))
    both(Stream(infer_call("add", A), triton_grpc_error="true"), INVALID, known.refusal_ends_stream(INVALID))
    both(flat(Stream(infer_call("nothing"), triton_grpc_error="false")), "OK", known.MARKED_REFUSAL)
