"""Loading and unloading, over both protocols."""

import base64
import json

import pytest
from compatibility.side_by_side import differences as known
from compatibility.side_by_side import models
from compatibility.side_by_side.asking import Call, get, infer, post, typed
from compatibility.side_by_side.harness import start_pair
from compatibility.side_by_side.models import A, B
from support.triton import pause_between_load_and_unload, wait_until

INDEX = post("/v2/repository/index")
CONFIG = {
    "backend": "python",
    "max_batch_size": "2",
    "input": [{"name": name, "data_type": "TYPE_INT32", "dims": [4]} for name in "AB"],
    "output": [{"name": "SUM", "data_type": "TYPE_INT32", "dims": [4]}],
}
SOURCE = models.source(models.ADD).encode()


@pytest.fixture(scope="module")
def servers(common_repository):
    """A pair of its own, since a failed load leaves a server unready."""
    flags = ("--model-control-mode=explicit", "--load-model=add")
    with start_pair(common_repository, *flags, despina=["--allow-model-upload=true"]) as pair:
        yield pair


def control(action, model, parameters=None):
    return post(f"/v2/repository/models/{model}/{action}", {"parameters": parameters} if parameters else b"")


def control_call(action, model, parameters=None):
    return Call(f"RepositoryModel{action.title()}", model_name=model, parameters=typed(parameters or {}))


def rows_of(*names):
    return lambda body: [row for row in (body if isinstance(body, list) else body["models"]) if row["name"] in names]


def wait_for_unloading(servers, *names):
    """Both servers answer an unload before the model has gone."""
    for server in servers:
        wait_until(lambda s=server: all(row.get("state") == "UNAVAILABLE" for row in rows_of(*names)(INDEX(s)["body"])))


def test_index(both):
    both(INDEX, 200)
    both(post("/v2/repository/index", {"ready": True}), 200)
    both(post("/v2/repository/index", {"ready": False, "unknown": 1}), 200)
    both(post("/v2/repository/index", {"ready": "yes"}), 400, known.mistake(known.WRONG_JSON, known.UNPARSABLE))
    both(post("/v2/repository/index", b"{"), 400, known.MISTAKE)
    both(post("/v2/repository/mine/index"), 200)
    both(Call("RepositoryIndex"), "OK")
    both(Call("RepositoryIndex", ready=True), "OK")
    both(Call("RepositoryIndex", repository_name="mine"), "UNIMPLEMENTED")
    for method in ("RepositoryModelLoad", "RepositoryModelUnload"):
        both(Call(method, repository_name="mine", model_name="add"), "UNIMPLEMENTED")
    for action in ("load", "unload"):
        both(post(f"/v2/repository/mine/models/add/{action}"), 501)


def test_an_ensemble_brings_its_steps_and_takes_them_away(both, servers):
    rows = rows_of("spare", "spare_pipeline")
    both(control("load", "spare_pipeline"), 200)
    both(INDEX, 200, view=rows)
    both(infer("spare_pipeline", A, B), 200, known.OUTPUT_ORDER)
    both(control_call("load", "spare_pipeline"), "OK")
    pause_between_load_and_unload()
    both(control_call("unload", "spare_pipeline", {"unload_dependents": True}), "OK")
    wait_for_unloading(servers, "spare", "spare_pipeline")
    both(INDEX, 200, view=rows)
    both(Call("RepositoryIndex"), "OK", view=rows)
    both(get("/v2/health/ready"), 200)
    both(get("/v2/models/spare/ready"), 400)
    both(get("/v2/models/spare"), 404)
    both(get("/v2/models/spare/stats"), 400)
    both(infer("spare", A, B), 404)
    both(infer("spare/versions/1", A, B), 404, known.UNLOADED_VERSION)


def test_a_config_in_the_request_outlasts_a_plain_load(both, servers):
    both(control("load", "spare", {"config": json.dumps(CONFIG)}), 200)
    both(control("load", "spare"), 200)
    assert both(get("/v2/models/spare/config"), 200)["body"]["max_batch_size"] == 2
    both(infer("spare", A, B), 200)
    pause_between_load_and_unload()
    both(control("unload", "spare"), 200)
    wait_for_unloading(servers, "spare")


def test_files_in_the_request(both, servers):
    parameters = {"config": json.dumps(CONFIG), "file:2/model.py": base64.b64encode(SOURCE).decode()}
    both(control("load", "sent", parameters), 200)
    both(infer("sent", A, B), 200)
    both(control_call("load", "sent", {"config": json.dumps(CONFIG), "file:3/model.py": SOURCE}), "OK")
    both(infer("sent", A, B), 200)
    pause_between_load_and_unload()
    both(control("unload", "sent"), 200)
    wait_for_unloading(servers, "sent")
    both(INDEX, 200, known.UPLOADED_ROWS, view=rows_of("sent"))


@pytest.mark.parametrize(("ask", "fine", "refused"), [(control, 200, 400), (control_call, "OK", "INVALID_ARGUMENT")])
def test_faulty_requests(both, ask, fine, refused):
    both(ask("load", "nothing"), refused, known.MISTAKE)
    both(ask("load", "misspelt"), refused, known.MISTAKE)
    both(ask("load", "spare", {"config": "{"}), refused, known.MISTAKE)
    both(ask("load", "spare", {"config": json.dumps({"max_bach_size": 1})}), refused, known.MISTAKE)
    both(ask("load", "spare", {"file:1/model.py": "AAAA" if ask is control else b"x"}), refused, known.MISTAKE)
    unknown = "unrecognized load parameter"
    if ask is control:
        both(ask("load", "spare", {"config": 1}), refused, known.mistake(known.WRONG_JSON, unknown))
        both(ask("load", "add", {"colour": "red"}), refused, known.mistake("unexpected error", unknown))
        wrong_type = known.unknown_option("Unable to parse")
    else:
        both(ask("load", "spare", {"config": 1}), refused, known.worded("invalid value type", unknown))
        both(ask("load", "add", {"colour": "red"}), refused)
        wrong_type = known.WRONG_PARAMETER
    both(ask("unload", "nothing"), fine)
    both(ask("unload", "nothing", {"colour": "red"}), refused, known.unknown_option("unrecognized unload parameter"))
    both(ask("unload", "nothing", {"unload_dependents": "yes"}), refused, wrong_type)
    both(get("/v2/health/ready"), 400)


def test_a_model_that_raises(both):
    both(control("load", "broken"), 400, known.LOAD_FAILURE)
    both(get("/v2/health/ready"), 400)
    both(Call("ServerReady"), "OK")
    both(get("/v2/health/live"), 200)
    both(INDEX, 200, known.LOAD_REASON, view=rows_of("broken"))
    both(infer("broken", A, B), 404)
    pause_between_load_and_unload()
    both(control("unload", "broken"), 200)
    both(get("/v2/health/ready"), 400)
