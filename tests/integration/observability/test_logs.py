"""What a real server logs, and the routes that change it."""

import json
import re

import pytest
import tritonclient.grpc
from support.triton import TritonProcess, wait_until
from support.watched import get, infer, infer_grpc, post, write_echo, write_family

from despina.testing import ServerProcess

DEFAULT = re.compile(r'([IWE])\d{4} \d\d:\d\d:\d\d\.\d{6} \d+ [\w.]+:\d+\] (".*)')
ISO8601 = re.compile(r'\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ ([IWE]) \d+ [\w.]+:\d+\] (".*)')
FORGERY = 'x"\nE0101 00:00:00.000000 1 evil.py:1] "forged"\r\x1b[2J\x85\u2028'


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    forward = ("--http-header-forward-pattern=^x-tenant", "--grpc-header-forward-pattern=^x-tenant")
    with ServerProcess(write_family(tmp_path_factory.mktemp("models")), "--log-access=true", *forward) as server:
        yield server


@pytest.fixture
def server(shared):
    before = get(shared, "/v2/logging").json()
    yield shared
    change(shared, **before)


def change(server, **settings):
    response = post(server, "/v2/logging", settings)
    assert response.status_code == 200, response.text
    return response.json()


def lines_with(server, text):
    server.wait_for_log(text)
    return [line for line in server.log.splitlines() if text in line]


def test_lines_and_settings_look_like_tritons(server, tmp_path):
    def seen(server):
        found = [get(server, "/v2/logging").json()]
        for log_format, pattern in (("default", DEFAULT), ("ISO8601", ISO8601)):
            found.append(change(server, log_format=log_format))
            for level in ("info", "warn", "error"):
                infer(server, "echo", say=f'{log_format}-{level} "a"\\\n\té', level=level)
                (line,) = lines_with(server, f"{log_format}-{level}")
                found.append((*pattern.fullmatch(line).groups(), re.search(r"\S+\]", line)[0]))
        return found

    with TritonProcess(write_echo(tmp_path)) as triton:
        assert seen(server) == seen(triton)


def test_the_table_of_models_is_readable(server):
    assert re.search(r"^ +\W*pipeline\W+1\W.*READY", server.log, re.MULTILINE), server.log


def test_no_text_forges_a_record(server):
    start = len(server.log)
    infer(server, "echo", id=FORGERY, say=FORGERY)
    infer(server, "echo", id=FORGERY, status=500, **{"raise": FORGERY})
    infer(server, "no%0AE0101%20such%1Bmodel", id="last", status=404)
    server.wait_for_log("such")
    log = server.log[start:]
    assert log.count("forged") >= 4
    assert not re.search("[\r\x1b\x85\u2028]", log)
    for line in log.splitlines():
        assert line.startswith(" ") or (DEFAULT.fullmatch(line) and not line.startswith("E0101 00")), line
    (said,) = (DEFAULT.fullmatch(line)[2] for line in log.splitlines() if re.match(r"I[^\]]* model\.py:", line))
    assert json.loads(said) == f"[request id: {FORGERY}] {FORGERY}"


def test_a_traceback_from_a_worker_keeps_its_lines(server):
    # A kind of its own, since an exception that repeats has no second traceback.
    infer(server, "echo", status=500, kind="OSError", **{"raise": "readable"})
    server.wait_for_log("OSError: readable")
    assert re.search(r'^ +File ".*model\.py", line \d+, in answer\n(.*\n){1,2} +OSError: readable$', server.log, re.M)


def test_json_lines_carry_the_request_id_through_an_ensemble(server):
    change(server, log_format="JSON")
    infer(server, "pipeline", id="json-1", say=FORGERY, level="warn")
    infer(server, "echo", id="json-2", status=500, kind="TypeError", **{"raise": "why"})
    wait_until(lambda: len(lines_with(server, "json-")) >= 4)
    records = [json.loads(line) for line in lines_with(server, "json-")]
    (said,) = (record for record in records if record["level"] == "warning")
    assert (said["message"], said["request_id"], said["source"].partition(":")[0]) == (FORGERY, "json-1", "model.py")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z", said["time"])
    (failed,) = (record for record in records if "traceback" in record)
    assert failed["request_id"] == "json-2" and failed["traceback"].endswith("TypeError: why")


def test_the_access_log_has_one_line_a_request_on_both_protocols(server):
    change(server, log_format="JSON", log_info=False)
    infer(server, "caller", id="access-http")
    infer(server, "echo", [[1, 2, 3]], id="access-bad", status=400)
    infer_grpc(server, "echo", request_id="access-grpc")
    records = {name: json.loads(*lines_with(server, f"access-{name}")) for name in ("http", "bad", "grpc")}
    assert {record["logger"] for record in records.values()} == {"despina.access"}
    assert [record["status"] for record in records.values()] == [200, 400, "OK"]


def test_each_level_has_its_own_switch_even_in_a_running_worker(server):
    def logged(tag):
        for level in ("verbose", "info", "warn", "error"):
            infer(server, "echo", say=f"{tag}:{level}", level=level)
        # Access lines do not come from the worker, so a record that does must mark the end.
        infer(server, "echo", say=f"{tag} ends", level="error")
        server.wait_for_log(f"{tag} ends")
        return re.findall(rf"{tag}:(\w+)", server.log)

    assert logged("first") == ["info", "warn", "error"]
    change(server, log_verbose_level=1, log_info=False, log_warning=False)
    assert logged("second") == ["verbose", "error"]


def test_grpc_reads_and_changes_the_same_settings(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        changed = client.update_log_settings({"log_warning": False, "log_verbose_level": 2, "log_format": "ISO8601"})
        assert changed == client.get_log_settings()
        with pytest.raises(Exception, match="invalid argument for --log_format"):
            client.update_log_settings({"log_format": "xml"})
    assert changed.settings["log_verbose_level"].uint32_param == 2
    settings = get(server, "/v2/logging").json()
    assert (settings["log_warning"], settings["log_verbose_level"], settings["log_format"]) == (False, 2, "ISO8601")


@pytest.mark.parametrize(
    ("bad", "status", "message"),
    [
        ({"log_file": "elsewhere.log"}, 501, "log file location can not be updated through network protocol"),
        ({"log_info": 1}, 400, "'log_info' is 1 but takes true or false"),
        ({"log_verbose_level": -1}, 400, "takes a whole number from 0"),
        ({"log_verbose_level": True}, 400, "takes a whole number from 0"),
        ({"log_format": ["JSON"]}, 400, "it takes default or ISO8601 or JSON"),
        ({"log_verbose": 1}, 400, "did you mean 'log_verbose_level'?"),
    ],
)
def test_a_bad_change_changes_nothing(server, bad, status, message):
    before = get(server, "/v2/logging").json()
    response = post(server, "/v2/logging", {"log_error": False, **bad})
    assert response.status_code == status and message in response.json()["error"]
    assert get(server, "/v2/logging").json() == before


def test_matching_headers_reach_the_model(server, tmp_path):
    headers = {"x-tenant-name": "blue", "x-other": "no"}
    infer(server, "pipeline", headers=headers, tell=str(tmp_path / "http"))
    infer_grpc(server, "pipeline", headers=headers, parameters={"tell": str(tmp_path / "grpc")})
    for told in (tmp_path / "http", tmp_path / "grpc"):
        assert json.loads(told.read_text())["parameters"] == {"tell": str(told), "x-tenant-name": "blue"}


def test_a_log_file_is_appended_to_and_follows_rotation(tmp_path):
    file = tmp_path / "server.log"
    file.write_text("earlier\n")

    class Quiet(ServerProcess):
        printed = ServerProcess.log
        log = property(lambda self: file.read_text())

    with Quiet(write_echo(tmp_path / "models"), f"--log-file={file}", "--log-format=json") as server:
        infer(server, "echo", say="before rotation")
        wait_until(lambda: "before rotation" in file.read_text())
        old = file.rename(tmp_path / "server.log.1")
        infer(server, "echo", say="after rotation")
        wait_until(lambda: file.exists() and "after rotation" in file.read_text())
        assert get(server, "/v2/logging").json()["log_file"] == str(file)
        assert server.printed == ""
    first, *records = old.read_text().splitlines()
    assert first == "earlier"
    assert "despina.access" not in {json.loads(record)["logger"] for record in records}
