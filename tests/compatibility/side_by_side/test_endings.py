"""Calls that end early. Triton sometimes crashes just after one, so each test has a pair of its own."""

import pytest
from compatibility.side_by_side.asking import SERVICE, Stream, channel, infer_call
from compatibility.side_by_side.harness import start_pair
from support.triton import wait_until


@pytest.fixture
def servers(common_repository):
    with start_pair(common_repository, "--model-control-mode=explicit", "--load-model=probe") as pair:
        yield pair


def test_a_model_sees_a_cancelled_call(both, tmp_path):
    def cancel(server):
        gate = tmp_path / str(server.process.pid)
        method = channel(server.grpc).unary_unary(f"/{SERVICE.full_name}/ModelInfer")
        call = method.future(infer_call("probe", parameters={"gate": str(gate)}).message())
        wait_until(gate.with_suffix(".entered").exists)
        call.cancel()
        wait_until(gate.with_suffix(".cancelled").exists)
        return {"status": call.code().name}

    both(cancel, "CANCELLED")


def test_a_models_error_ends_a_stream_that_asks_for_that(both):
    both(Stream(infer_call("probe", parameters={"fail": "NOT_FOUND"}), triton_grpc_error="true"), "NOT_FOUND")
