"""The machine misbehaves: nobody reads the log, or a repository's mount is lost."""

import contextlib
import os
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import httpx
import pytest
from support.bystander import Bystander, serve_with_bystander
from support.control import Control, write_adder
from support.onnx_models import identity, onnx_file
from support.python_models import infer, write_puppet
from support.triton import wait_until

from despina.testing import write_model

SHOUT = "for _ in range(200): pb.Logger.log_error('x' * 30_000)"  # More than the pipe and the backlog hold.


def gauge(server, name):
    page = httpx.get(f"http://{server.metrics}/metrics", trust_env=False).text
    return float(re.search(rf"^{name} (\S+)", page, re.MULTILINE)[1])


@contextlib.contextmanager
def logging_to_a_pipe(repository, blocking):
    """Yields a server whose log has been read up to the end of its start."""
    write_model(repository, "bystander", None, onnx_file(identity("FP32", [1])))
    write_puppet(repository, "noisy")
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    flags = ["--host=127.0.0.1", "--http-port=0", "--grpc-port=0", "--metrics-port=0", "--log-access=true"]
    command = [sys.executable, "-m", "despina", "serve", repository, *flags]
    with open(reading) as pipe, subprocess.Popen(command, stdout=writing, stderr=writing) as process:
        os.close(writing)
        try:
            log = ""
            while "Despina is ready" not in log:
                log += (line := pipe.readline())
                assert line, log
            http, metrics = (re.search(rf"Started {name} at (\S+:\d+)", log)[1] for name in ("HTTPS.*?", "Metrics.*?"))
            yield SimpleNamespace(process=process, pipe=pipe, http=http, metrics=metrics)
        finally:
            process.kill()


def test_a_log_that_nobody_reads_stops_nothing(tmp_path):
    with logging_to_a_pipe(tmp_path, blocking=True) as server:
        with Bystander(server):
            assert infer(server, "noisy", noisy=SHOUT).status_code == 200
            assert {infer(server, "noisy", noisy="raise ValueError").status_code for _ in range(200)} == {500}
        assert gauge(server, "despina_log_lines_dropped_total") > 50
        server.process.terminate()
        assert server.process.wait(30) == 0


def test_a_log_that_is_read_again_says_how_much_it_lacks(tmp_path):
    with logging_to_a_pipe(tmp_path, blocking=False) as server:
        assert infer(server, "noisy", noisy=SHOUT).status_code == 200
        lines = []
        reader = threading.Thread(target=lambda: [lines.append(line) for line in server.pipe])
        reader.start()
        wait_until(lambda: any("log lines were dropped" in line for line in lines))
        server.process.terminate()
        reader.join()
    dropped = sum(map(int, re.findall(r"(\d+) log lines were dropped", "".join(lines))))
    whole = sum(line.endswith(f'"{"x" * 30_000}"\n') for line in lines)
    # The request's own line in the access log may have been dropped too.
    assert whole < 200 and whole + dropped in (200, 201)


@pytest.mark.parametrize("litter", ["", "lost+found"])
def test_a_repository_that_turns_up_empty_keeps_its_models(tmp_path, litter):
    mount, other = tmp_path / "mount", tmp_path / "other"
    write_adder(mount, "kept", 1)
    other.mkdir()
    flags = ("--model-control-mode=poll", "--repository-poll-secs=0.1", f"--model-repository={other}")
    with serve_with_bystander(mount, *flags) as server:
        api = Control(server)
        with Bystander(server):
            mount.rename(tmp_path / "away")
            (mount / litter).mkdir(parents=True)
            # The other repository is still followed, which also shows that polls go by.
            for amount in (1, 2):
                write_adder(other, "ticker", amount)
                wait_until(lambda amount=amount: api.answers("ticker", amount))
            assert api.answers("kept", 1) and api.ready()
            assert server.log.count("its loaded models go on serving") == 1
            assert gauge(server, "despina_repository_outages") == 1
        (mount / "README").write_text("These models have been withdrawn.")
        wait_until(lambda: api.loaded() == {"ticker"})
        assert gauge(server, "despina_repository_outages") == 0
