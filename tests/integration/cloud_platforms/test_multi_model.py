"""A multi-model endpoint: SageMaker unpacks archives, and has the container load, invoke and unload them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cloud_platforms import TARGET, PlatformServer, answer, client, request
from support.control import PYTHON, TENSORS, chain, script, write_adder
from support.triton import wait_until
from support.watched import samples, scrape

from despina.testing import write_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(root):
    env = {
        "SAGEMAKER_MULTI_MODEL": "true",
        "SAGEMAKER_BIND_TO_PORT": "0",
        "SAGEMAKER_TRITON_ALLOW_METRICS": "true",
        "SAGEMAKER_TRITON_METRICS_PORT": "0",
    }
    with PlatformServer("sagemaker", f"--sagemaker-models-root={root}", env=env) as server:
        yield server
        assert server.stop() == 0


class Endpoint:
    def __init__(self, http, root):
        self.http, self.root = http, root

    def archive(self, name):
        return self.root / name / "model"

    def load(self, name, url=None, target=None):
        body = {"model_name": name, "url": str(url or self.archive(name))}
        return self.http.post("/models", json=body, headers={TARGET: target} if target else {})

    def invoke(self, name, x=0, **options):
        return self.http.post(f"/models/{name}/invoke", json=request(x), **options)

    def unload(self, name):
        return self.http.delete(f"/models/{name}").status_code

    def listed(self):
        return self.http.get("/models").json()["models"]


@pytest.fixture
def endpoint(server, root):
    with client(server, "Sagemaker") as http:
        yield (endpoint := Endpoint(http, root))
        assert http.get("/ping").status_code == 200
        for model in endpoint.listed():
            assert endpoint.unload(model["modelName"]) == 200
    assert not samples(scrape(server), "nv_inference_request_success"), "a model was left loaded"
    for folder in root.iterdir():
        shutil.rmtree(folder)


def test_the_life_of_a_model(endpoint):
    write_adder(endpoint.archive("a"), "adder", 1, config=f'name: "adder" {TENSORS}')
    entry = {"modelName": "a", "modelUrl": str(endpoint.archive("a"))}
    assert endpoint.invoke("a").status_code == 404
    assert [endpoint.load("a", target="a.tar.gz").status_code for _ in range(2)] == [200, 409]
    assert (endpoint.listed(), endpoint.http.get("/models/a").json()) == ([entry], entry)
    reply = endpoint.invoke("a", 2)
    assert (answer(reply), reply.json()["model_name"]) == (3, "a.tar.gz")
    assert [endpoint.unload("a") for _ in range(2)] == [200, 404]
    assert (endpoint.listed(), endpoint.http.get("/models/a").status_code) == ([], 404)
    assert endpoint.invoke("a").status_code == 404
    write_adder(endpoint.archive("a"), "adder", 5)
    assert endpoint.load("a").status_code == 200 and answer(endpoint.invoke("a")) == 5


@pytest.mark.parametrize("config", [TENSORS, None])
def test_an_archive_may_be_one_models_folder(endpoint, config):
    write_adder(endpoint.root / "a", "model", 7, config=config)
    assert endpoint.load("a").status_code == 200 and answer(endpoint.invoke("a")) == 7


def test_only_the_name_in_the_path_chooses_the_model(endpoint):
    for amount, (name, target) in enumerate([("a", "same.tar.gz"), ("b", "same.tar.gz"), ("c", "folder/c.tar.gz")]):
        write_adder(endpoint.archive(name), "adder", amount)
        assert endpoint.load(name, target=target).status_code == 200
    assert [answer(endpoint.invoke(name, headers={TARGET: "same.tar.gz"})) for name in "abc"] == [0, 1, 2]


def test_ensembles_keep_their_own_steps(endpoint):
    for name, amount in (("a", 1), ("b", 10)):
        write_adder(endpoint.archive(name), "step", amount, config=TENSORS)
        write_model(endpoint.archive(name), "inner", chain("step", "step"), {})
        write_model(endpoint.archive(name), "all", chain("inner", "step"), {})
        assert endpoint.load(name).status_code == 200
    assert [answer(endpoint.invoke(name)) for name in "ab"] == [3, 30]
    assert endpoint.unload("a") == 200 and answer(endpoint.invoke("b")) == 30
    for name, steps in (("c", ["step"]), ("d", ["inner"])):
        write_model(endpoint.archive(name), "inner", chain("step"), {})
        write_model(endpoint.archive(name), "all", chain("inner", *steps), {})
        assert "depends on 'step', which its archive lacks" in endpoint.load(name).json()["error"]


def test_a_failed_load_leaves_nothing_and_can_be_repeated(endpoint):
    write_adder(endpoint.archive("a"), "good", 1, config=TENSORS)
    write_adder(endpoint.archive("a"), "bad", 1, config="max_bach_size: 1")
    write_model(endpoint.archive("a"), "all", chain("good", "bad"), {})
    reply = endpoint.load("a", target="BLOOM.tar.gz")
    assert reply.status_code == 400 and "max_bach_size" in reply.json()["error"] and endpoint.listed() == []
    write_adder(endpoint.archive("a"), "bad", 1, config=TENSORS)
    assert endpoint.load("a").status_code == 200 and answer(endpoint.invoke("a")) == 2
    write_adder(endpoint.archive("b"), "good", 1, config=TENSORS)
    write_adder(endpoint.archive("b"), "bad", 1, config="max_bach_size: 1")
    write_model(endpoint.archive("b"), "all", chain("good", "bad"), {})
    assert endpoint.load("b").status_code == 400


def test_loads_of_one_name_at_once_load_it_once(endpoint):
    write_adder(endpoint.archive("a"), "adder", 1)
    with ThreadPoolExecutor() as pool:
        assert sorted(reply.status_code for reply in pool.map(endpoint.load, "aaa")) == [200, 409, 409]


def test_lack_of_memory_is_507(endpoint):
    write_model(endpoint.archive("a"), "m", PYTHON, {"1/model.py": script(initialize="raise MemoryError")})
    assert endpoint.load("a").status_code == 507
    failing = script(before="raise RuntimeError('CUDA out of memory' if x else 'a bug')")
    write_model(endpoint.archive("b"), "m", PYTHON, {"1/model.py": failing})
    assert endpoint.load("b").status_code == 200
    assert [endpoint.invoke("b", x).status_code for x in (1, 0)] == [507, 500]
    mistaken = {"inputs": [request(1)["inputs"][0] | {"name": "out of memory"}]}
    assert endpoint.http.post("/models/b/invoke", json=mistaken).status_code == 400


def test_an_unload_answers_once_the_last_request_has_and_the_model_has_closed(endpoint, server, tmp_path):
    gate = tmp_path / "gate"
    write_model(endpoint.archive("slow"), "m", PYTHON, {"1/model.py": script("4", before=f"wait_for('{gate}')")})
    assert endpoint.load("slow").status_code == 200
    with ThreadPoolExecutor() as pool:
        invoking = pool.submit(endpoint.invoke, "slow")
        wait_until(gate.with_suffix(".reached").exists)
        unloading = pool.submit(endpoint.unload, "slow")
        wait_until(lambda: not samples(scrape(server), "nv_inference_request_success"))
        assert not unloading.done() and endpoint.invoke("slow").status_code == 404
        gate.touch()
        assert (answer(invoking.result()), unloading.result()) == (4, 200)


def test_a_url_cannot_leave_the_platforms_folder(endpoint, root, tmp_path):
    outside = write_adder(tmp_path / "a/model", "adder", 1).parent
    (root / "linked").mkdir()
    endpoint.archive("linked").symlink_to(outside)
    endpoint.archive("inner").mkdir(parents=True)
    (endpoint.archive("inner") / "adder").symlink_to(outside / "adder")
    climbing = f"{root}/../{tmp_path.name}/a/model"
    for url in (outside, climbing, endpoint.archive("linked"), root, root / "inner", "a/model", f"{root}/a/\0"):
        assert "must be a folder like" in endpoint.load("a", url).json()["error"]
    assert "leads out of" in endpoint.load("inner").json()["error"]
    assert endpoint.listed() == []


def test_a_bad_load_says_what_is_wrong(endpoint):
    endpoint.archive("empty").mkdir(parents=True)
    for name in ("first", "second"):
        write_adder(endpoint.archive("two"), name, 1)
    replies = {
        "no such folder": endpoint.load("absent"),
        "holds no model": endpoint.load("empty"),
        "holds several models ('first', 'second')": endpoint.load("two"),
        "the model_name is 'a/b'": endpoint.load("a/b"),
        "missing required field `url`": endpoint.http.post("/models", json={"model_name": "a"}),
        "a load takes at most": endpoint.load("a" * 20_000),
    }
    for words, reply in replies.items():
        assert reply.status_code == 400 and words in reply.json()["error"]
    assert endpoint.load("two", endpoint.archive("two") / "second").status_code == 200
