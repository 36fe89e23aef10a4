"""Explicit mode, through the real server."""

import base64
import concurrent.futures
import hashlib
import json
import shutil

import psutil
import pytest
import tritonclient.grpc
from support.control import PYTHON, TENSORS, adder, chain, error, ok, script, serve, write_adder
from support.triton import wait_until

from despina.testing import write_model


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("explicit")
    for name in ("models", "more", "tmp"):
        (root / name).mkdir()
    return root


@pytest.fixture(scope="module")
def models(root):
    return root / "models"


@pytest.fixture(scope="module")
def api(root, models):
    flags = ["--model-control-mode=explicit", "--allow-model-upload=true", "--model-config-name=edge"]
    with serve(models, f"--model-repository={root / 'more'}", *flags, env={"TMPDIR": str(root / "tmp")}) as api:
        yield api


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        yield pool


def upload(content):
    return base64.b64encode(content).decode()


def test_a_model_goes_through_tritons_states(api, root):
    write_adder(root / "more", "states", 1)
    assert api.index("states") == [{"name": "states"}]
    assert "is not found" in error(api.request("states"), 404)
    ok(api.load("states"))
    assert api.index("states") == [{"name": "states", "version": "1", "state": "READY"}]
    assert api.infer("states", 2) == 3
    ok(api.unload("states"))
    assert "unload" in error(api.request("states"), 404)
    wait_until(lambda: api.reason("states") == "unloaded")
    assert api.ready()


def test_an_unknown_name_gets_a_suggestion(api, models):
    write_adder(models, "ranker", 1)
    assert error(api.load("rankre")).endswith("failed to poll from model repository; did you mean 'ranker'?")
    assert api.index("rankre") == []
    assert api.ready()


def test_a_name_in_two_repositories_is_refused(api, root):
    for repository in ("models", "more"):
        write_adder(root / repository, "twice", 1)
    assert "appears in two or more repositories" in error(api.load("twice"))
    ok(api.unload("twice"))


@pytest.mark.parametrize(
    ("policy", "versions"),
    [("latest { num_versions: 2 }", [2, 3]), ("all {}", [1, 2, 3]), ("specific { versions: [1, 7] }", [1])],
)
def test_version_policies(api, models, policy, versions):
    if not (models / "policies").exists():
        write_adder(models, "policies", 1, 2, 3)
    (models / "policies/config.pbtxt").write_text(f"version_policy {{ {policy} }}")
    ok(api.load("policies"))
    assert [api.infer("policies", version=version) for version in api.versions("policies")] == versions
    assert api.infer("policies") == versions[-1]
    assert policy.split()[0] in api.http.get("models/policies/config").json()["version_policy"]
    assert api.server.log.count(f"loaded 'policies' version {versions[-1]}") == 1


def test_a_misspelt_field_is_explained_every_time(api, models):
    folder = write_adder(models, "misspelt", 1, config='name: "misspelt"\nmax_bach_size: 8\n')
    fault = f"{folder}/config.pbtxt:2: unknown field 'max_bach_size'; did you mean 'max_batch_size'?"
    for _ in range(2):
        assert error(api.load("misspelt")) == f"failed to load 'misspelt', {fault}"
    assert not api.ready()
    (folder / "config.pbtxt").write_text("max_batch_size: 8")
    ok(api.load("misspelt"))
    assert api.ready()


def test_a_failed_reload_leaves_every_old_version_serving(api, models):
    folder = write_adder(models, "sturdy", 1, 2, config="version_policy { all {} }")
    ok(api.load("sturdy"))
    (folder / "1/model.onnx").write_bytes(adder(10))
    (folder / "2/model.onnx").write_bytes(adder(20)[:-9])
    with api.traffic("sturdy"):
        cause = error(api.load("sturdy")).removeprefix("failed to load 'sturdy', ")
    assert "2/model.onnx" in cause and cause in api.reason("sturdy") and cause in api.server.log
    assert [api.infer("sturdy", version=version) for version in (1, 2)] == [1, 2]
    assert api.ready()


def test_new_versions_and_edited_steps_fail_no_request(api, models):
    write_adder(models, "first", 1)
    write_adder(models, "second", 10)
    write_adder(models, "third", 100)
    write_model(models, "pipeline", chain("first", "second"), {})
    ok(api.load("pipeline"))
    with api.traffic("pipeline", "first") as seen:
        for change, model, answer in (
            (lambda: write_model(models, "first", None, {"2/model.onnx": adder(2)}), "first", 12),
            (lambda: write_adder(models, "second", 20), "second", 22),
            (lambda: write_model(models, "pipeline", chain("first", "third"), {}), "pipeline", 102),
        ):
            change()
            ok(api.load(model))
            assert api.infer("pipeline") == answer
            wait_until(lambda answer=answer: ("pipeline", answer) in seen)


def test_a_reload_warms_before_it_swaps_and_drains_after(api, models, tmp_path, pool):
    warm, finish = tmp_path / "warm", tmp_path / "finish"
    sample = 'model_warmup [{ name: "w" batch_size: 1 inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 zero_data: true } } }]'  # noqa: E501
    write_model(models, "slow", PYTHON, {"1/model.py": script("1", before=f"x and wait_for('{finish}')")})
    ok(api.load("slow"))
    write_model(models, "slow", PYTHON + sample, {"1/model.py": script("2", before=f"wait_for('{warm}')")})
    load = pool.submit(api.load, "slow")
    wait_until(warm.with_suffix(".reached").exists)
    assert api.infer("slow") == 1
    running = pool.submit(api.infer, "slow", 1)
    wait_until(finish.with_suffix(".reached").exists)
    warm.touch()
    ok(load.result())
    assert api.infer("slow") == 2
    finish.touch()
    assert running.result() == 1
    ok(api.unload("slow"))


def test_models_load_at_once_while_others_answer(api, models, tmp_path, pool):
    write_adder(models, "bystander", 1)
    ok(api.load("bystander"))
    for name in ("left", "right"):
        write_model(models, name, PYTHON, {"1/model.py": script(initialize=f"wait_for('{tmp_path / name}')")})
    loads = [pool.submit(api.load, name) for name in ("left", "right")]
    wait_until(lambda: len(list(tmp_path.glob("*.reached"))) == 2)
    assert api.infer("bystander") == 1
    assert api.index("left")[0]["state"] == "LOADING"
    for name, load in zip(("left", "right"), loads, strict=True):
        (tmp_path / name).touch()
        ok(load.result())
        ok(api.unload(name))


def test_an_ensemble_follows_its_members(api, models):
    for name in ("own", "shared", "asked"):
        write_adder(models, name, 1)
    write_model(models, "inner", chain("own", "shared", "asked"), {})
    write_model(models, "outer", chain("inner"), {})
    write_model(models, "neighbour", chain("shared"), {})
    family = {"own", "shared", "asked", "inner", "outer", "neighbour"}
    for name in ("asked", "outer", "neighbour"):
        ok(api.load(name))
    ok(api.unload("own"))
    assert api.loaded() & family == {"shared", "asked", "neighbour"}
    ok(api.load("own"))
    assert api.infer("outer") == 3
    ok(api.unload("own"))
    ok(api.load("outer"))
    ok(api.unload("outer", unload_dependents=True))
    assert api.loaded() & family == {"shared", "asked", "neighbour"}


def test_loading_one_member_does_not_reload_another(api, models):
    write_adder(models, "touched", 1)
    write_adder(models, "unready", 10)
    write_model(models, "pair", chain("touched", "unready"), {})
    ok(api.load("pair"))
    write_adder(models, "touched", 2)
    write_adder(models, "unready", 20)
    ok(api.load("touched"))
    assert api.infer("pair") == 12


def test_ensembles_that_contain_each_other_are_refused(api, models):
    write_adder(models, "leaf", 1)
    write_model(models, "hen", chain("egg"), {})
    write_model(models, "egg", chain("hen"), {})
    assert "circular dependency between ensembles: egg -> hen -> egg" in error(api.load("hen"))
    write_model(models, "egg", chain("leaf"), {})
    ok(api.load("hen"))
    write_model(models, "egg", chain("hen"), {})
    assert "circular dependency" in error(api.load("egg"))
    assert api.infer("hen") == 1


def test_the_named_config_is_preferred(api, models):
    files = {"1/model.onnx": adder(1), "configs/edge.pbtxt": "max_batch_size: 3", "configs/other.pbtxt": "nonsense"}
    write_model(models, "named", "max_batch_size: 5", files)
    ok(api.load("named"))
    assert api.http.get("models/named/config").json()["max_batch_size"] == 3


def test_checksums(api, models):
    content = adder(1)
    sums = "".join(
        f'parameters {{ key: "{name}:1/model.onnx" value: "{hashlib.new(name, content).hexdigest().upper()}" }}\n'
        for name in ("MD5", "SHA256")
    )
    config = f'model_repository_agents {{ agents {{ name: "checksum"\n{sums} }} }}'
    folder = write_model(models, "checked", config, {"1/model.onnx": content})
    ok(api.load("checked"))
    (folder / "1/model.onnx").write_bytes(adder(2))
    assert "hash for file '1/model.onnx': expected" in error(api.load("checked"))
    assert api.infer("checked") == 1
    for old, new, fault in (
        ("MD5:1/", "MD5:../", "must be relative"),
        ("MD5:", "CRC:", "config.pbtxt:2: a checksum's key is ALGORITHM:FILE"),
        ('value: "', 'value: "0', "must be 32 hexadecimal digits"),
        ('"checksum"', '"relocation"', "'relocation' is not supported"),
    ):
        (folder / "config.pbtxt").write_text(config.replace(old, new, 1))
        assert fault in error(api.load("checked"))


def test_a_config_override_holds_until_the_files_change(api, models):
    def rows():
        return api.http.get("models/tuned/config").json()["max_batch_size"]

    write_adder(models, "tuned", 1, config="max_batch_size: 2")
    ok(api.load("tuned", config='{"max_batch_size": "16"}'))
    ok(api.load("tuned"))
    assert rows() == 16
    assert "did you mean 'max_batch_size'" in error(api.load("tuned", config='{"max_bach_size": 1}'))
    assert rows() == 16
    write_adder(models, "tuned", 2)
    ok(api.load("tuned"))
    assert rows() == 2


def test_uploaded_files_serve_and_leave_nothing_behind(api, root):
    assert "requires model configuration" in error(api.load("sent", **{"file:1/model.onnx": upload(adder(1))}))
    ok(api.load("sent", config="{}", **{"file:1/model.onnx": upload(adder(1))}))
    with tritonclient.grpc.InferenceServerClient(api.server.grpc) as client:
        client.load_model("sent", config="{}", files={"file:4/model.onnx": adder(4)})
    refusal = error(api.load("sent", config="{}", **{"file:5/model.onnx": upload(b"junk")}))
    assert "sent/5/model.onnx" in refusal and str(root) not in refusal
    ok(api.load("sent"))
    assert api.infer("sent") == 4
    wait_until(lambda: len(list(root.glob("tmp/despina-upload-*"))) == 1)
    ok(api.unload("sent"))
    wait_until(lambda: not list(root.glob("tmp/despina-upload-*")))


@pytest.mark.parametrize("path", ["../escaped", "1/../../../escaped", "{root}/escaped", "", "1/a\0b", "a/" * 2000])
def test_an_uploaded_file_stays_in_its_folder(api, root, path):
    files = {"file:1/model.onnx": upload(adder(1)), f"file:{path.format(root=root)}": upload(b"x")}
    assert "cannot store file" in error(api.load("confined", config="{}", **files))
    assert not list(root.rglob("escaped")) and not list(root.glob("tmp/despina-upload-*"))


@pytest.mark.parametrize("name", ["..", ".", "../outside", "{root}/outside", ".hidden", "a\nb", "x" * 300])
def test_a_name_stays_in_its_repository(api, root, name):
    write_adder(root, "outside", 1)
    write_adder(root / "models", ".hidden", 1)
    with tritonclient.grpc.InferenceServerClient(api.server.grpc) as client:
        for extra in ({}, {"config": "{}", "files": {"file:1/model.onnx": adder(1)}}):
            with pytest.raises(Exception, match="not the name of a folder"):
                client.load_model(name.format(root=root), **extra)


def parameter(key, text):
    return {"parameters": {key: {"string_value": text}}}


@pytest.mark.parametrize(
    "config",
    [
        {"default_model_filename": "../../../outside/1/model.onnx"},
        {"backend": "../../outside"},
        {"runtime": "/outside/model.py"},
        {"output": [{"name": "y", "label_filename": "../../outside/labels.txt"}]},
        {"model_operations": {"op_library_filename": ["liboutside.so"]}},
        {
            "optimization": {
                "execution_accelerators": {
                    "gpu_execution_accelerator": [{"name": "x", "parameters": {"k": "/outside"}}]
                }
            }
        },
        {
            "optimization": {
                "execution_accelerators": {
                    "gpu_execution_accelerator": [
                        {"name": "tensorrt", "parameters": {"trt_extra_plugin_lib_paths": "liboutside.so"}}
                    ]
                }
            }
        },
        parameter("EXECUTION_ENV_PATH", "outside.tar.gz"),
        parameter("EXECUTION_ENV_PATH", "$$TRITON_MODEL_DIRECTORY/../outside.tar.gz"),
        parameter("vocabulary", "/outside"),
        parameter("vocabulary", '["a","~/outside"]'),
    ],
    ids=json.dumps,
)
def test_an_override_names_nothing_outside_the_models_folder(api, models, config):
    if not (models / "fenced").exists():
        write_adder(models, "fenced", 1)
        ok(api.load("fenced"))
    refusal = error(api.load("fenced", config=json.dumps(config)))
    assert any(words in refusal for words in ("must be relative", "not a path", "outside the model's folder"))


def test_an_override_may_repeat_the_operators_own_paths(api, models):
    config = PYTHON + 'parameters { key: "vocabulary" value { string_value: "/data/words" } }'
    write_model(models, "trusted", config, {"1/model.py": script("1")})
    ok(api.load("trusted"))
    config = api.http.get("models/trusted/config").json()
    for key, text in {"url": "https://example.invalid/a", "hub": "org/name", "range": "1..2"}.items():
        config["parameters"] |= parameter(key, text)["parameters"]
    ok(api.load("trusted", config=json.dumps(config)))
    ok(api.unload("trusted"))


def test_instances_are_added_and_removed_in_place(api, models, tmp_path):
    def resize(count, group=""):
        (folder / "config.pbtxt").write_text(f"{PYTHON}instance_group [{{ count: {count} kind: KIND_CPU }}{group}]")
        return api.load("elastic")

    def workers():
        return {int(path.name) for path in started.iterdir() if psutil.pid_exists(int(path.name))}

    (started := tmp_path / "started").mkdir()
    initialize = f"assert not os.path.exists('{tmp_path}/fail'); pathlib.Path('{started}', str(os.getpid())).touch()"
    folder = write_model(models, "elastic", None, {"1/model.py": script("os.getpid()", initialize, "time.sleep(0.01)")})
    ok(resize(1))
    first = workers()
    with api.traffic("elastic", connections=6) as seen:
        ok(resize(3))
        three = workers()
        assert len(three) == 3 and first < three
        wait_until(lambda: {pid for _, pid in list(seen)} == three)
        (tmp_path / "fail").touch()
        assert "AssertionError" in error(resize(4))
        assert "config.pbtxt:5: instance group" in error(resize(1, ", { kind: KIND_GPU gpus: 99 }"))
        assert workers() == three
        assert api.http.get("models/elastic/config").json()["instance_group"][0]["count"] == 3
        ok(resize(1))
        wait_until(lambda: workers() == first)
    assert api.http.get("models/elastic/config").json()["instance_group"][0]["count"] == 1
    ok(api.unload("elastic"))
    wait_until(lambda: not workers())


@pytest.mark.parametrize("change", ["resize", "reload", "new version"])
def test_a_sequence_ends_where_it_began(api, models, change):
    name = f"stateful-{change[:3]}-{change[-1]}"
    config = PYTHON.replace("4", "1") + "sequence_batching { max_sequence_idle_microseconds: 600000000 }\n"
    config += "version_policy { all {} }\n"
    files = {"1/model.py": script("os.getpid()")}
    folder = write_model(models, name, config + "instance_group [{ count: 2 kind: KIND_CPU }]", files)
    ok(api.load(name))
    homes = {number: api.infer(name, sequence_id=number, sequence_start=True) for number in (1, 2)}
    assert len(set(homes.values())) == 2
    if change == "new version":
        shutil.copytree(folder / "1", folder / "2")
    else:
        write_model(models, name, config + "instance_group [{ kind: KIND_CPU }]", files if change == "reload" else {})
    ok(api.load(name))
    assert {number: api.infer(name, sequence_id=number, sequence_end=True) for number in homes} == homes
    left = {"resize": 1, "reload": 0, "new version": 2}[change]
    wait_until(lambda: sum(psutil.pid_exists(int(pid)) for pid in homes.values()) == left)
    ok(api.unload(name))


@pytest.mark.parametrize(("hosting", "reloads", "workers"), [("thread", 60, 0), ("shared", 8, 1)])
def test_reloads_fail_no_request_and_leak_nothing(tmp_path, hosting, reloads, workers):
    weights = 4_000_000

    def reload(number):
        write_adder(tmp_path, "churn", number, ballast=weights, config=TENSORS)
        ok(api.load("churn"))
        assert api.infer("churn") == number

    write_model(tmp_path, "around", chain("churn"), {})
    with serve(tmp_path, "--model-control-mode=explicit", f"--hosting={hosting}") as api:
        process = psutil.Process(api.server.process.pid)
        reload(0)
        ok(api.load("around"))
        with api.traffic("churn", "around", connections=1) as seen:
            wait_until(lambda: sum(list(seen.values())) > 50)
        before, descriptors = process.memory_info().rss, process.num_fds()
        with api.traffic("churn", "around", connections=1) as seen:
            for number in range(1, reloads + 1):
                reload(number)
        assert len(seen) > reloads
        # The allocator may keep the room of a few copies. A leak would keep one for each reload.
        wait_until(lambda: process.memory_info().rss < before + 6 * weights, 20)
        wait_until(lambda: len(process.children()) == workers, 20)
        wait_until(lambda: process.num_fds() <= descriptors + 3, 20)
