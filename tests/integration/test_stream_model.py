"""`StreamModel`, in both kinds of hosting."""

import shutil

import pytest
from support import counting_backend
from support.python_models import DECOUPLED, lines, open_request, settled, stream
from support.triton import wait_until

from despina.testing import ServerProcess, write_model


@pytest.fixture(scope="module", params=["process", "thread"])
def server(request, tmp_path_factory):
    site, models = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("models")
    record = {"METADATA": "Name: counting\nVersion: 1\n", "entry_points.txt": "[despina]\ncounting = counting_backend"}
    write_model(site, "counting-1.dist-info", None, record)
    shutil.copy(counting_backend.__file__, site)
    write_model(models, "m", f'backend: "counting" {DECOUPLED}', {"1/count.txt": "any"})
    # A stream may leave a sixteenth of these bytes unread before its model waits.
    flags = (f"--hosting={request.param}", f"--max-pending-bytes={16 << 20}")
    with ServerProcess(models, *flags, env={"PYTHONPATH": str(site)}) as server:
        yield server


@pytest.mark.parametrize(("ending", "last"), [("", None), ("error", "no more"), ("own", [-1])])
def test_a_stream_ends_once(server, ending, last):
    assert stream(server, "m", [200], ending=ending) == [[*([number] for number in range(200)), last]]
    assert "Traceback" not in server.log


def test_a_slow_reader_holds_up_only_its_own_stream_and_may_leave(server, tmp_path):
    with open_request(server, "models/m/generate_stream", X=100_000, folder=str(tmp_path)):
        assert settled(lambda: len(lines(tmp_path / "sent"))) < 1000
        assert stream(server, "m", [2]) == [[[0], [1], None]]
    wait_until((tmp_path / "cleaned").exists)
    assert len(lines(tmp_path / "sent")) < 100_000


def test_a_generator_that_never_awaits_takes_turns_and_can_be_cancelled(server, tmp_path):
    # It is slow enough never to wait for its reader.
    with open_request(server, "models/m/generate_stream", X=100_000, folder=str(tmp_path), blocking=True):
        wait_until((tmp_path / "sent").exists)
        assert stream(server, "m", [2]) == [[[0], [1], None]]
    wait_until((tmp_path / "cleaned").exists)
