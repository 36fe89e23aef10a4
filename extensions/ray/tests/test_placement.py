"""From a repository and flags to units, with no cluster."""

import os

import pytest
from support.cluster.network import exposure
from support.control import chain

import despina
from despina.plugins import hookimpl
from despina.testing import write_model
from despina_ray.command import plan_for
from despina_ray.flags import USAGE, read_flags
from despina_ray.placement import KEYS
from despina_ray.replica import ReplicaPlugin

STORE_PLUGIN = """
from dataclasses import dataclass

from despina.plugins import hookimpl
from despina.plugins.ports import PortServer, PortSpec
from despina.plugins.settings import setting

@dataclass(frozen=True)
class Settings:
    store_port: int = setting(0, "where the engine finds its store")
    admin_port: int = setting(0, "a port to open")

@hookimpl
def despina_settings():
    return [Settings]

@hookimpl
def despina_ports(options):
    return [PortSpec("admin", options[Settings].admin_port, PortServer)]

@hookimpl
def despina_cache_store(name):
    return None
"""


def plan(repository, configs, *flags, scripts=None):
    for name, config in configs.items():
        write_model(repository, name, config, {"1/model.py": (scripts or {}).get(name, "")})
    return plan_for(read_flags([str(repository), *flags]))


def groups(*arguments, **options):
    return [unit.models for unit in plan(*arguments, **options).units]


@pytest.mark.parametrize(
    ("config", "cpus", "gpus"),
    [
        ("", 1, 0),
        ("instance_group [{count: 3, kind: KIND_CPU}, {count: 2}]", 5, 0),
        ("instance_group [{count: 3, kind: KIND_GPU}]", 1, 1),
        ("instance_group [{kind: KIND_GPU, gpus: [0, 1]}, {kind: KIND_CPU, count: 2}]", 2, 2),
        ("instance_group [{gpus: [0]}]", 1, 1),
        ("instance_group [{kind: KIND_MODEL}]", 1, 1),
        ('platform: "tensorrt_plan"', 1, 1),
        ('backend: "vllm"', 1, 1),
        ('backend: "vllm" instance_group [{kind: KIND_CPU}]', 1, 0),
    ],
)
def test_resources_follow_the_instance_groups(tmp_path, config, cpus, gpus):
    (unit,) = plan(tmp_path, {"model": config}).units
    assert (unit.placement.cpus, unit.placement.gpus) == (cpus, gpus)


def test_device_cpu_asks_for_no_gpu(tmp_path):
    (unit,) = plan(tmp_path, {"model": "instance_group [{count: 3, kind: KIND_GPU}]"}, "--device=cpu").units
    assert (unit.placement.cpus, unit.placement.gpus) == (3, 0)


def test_a_tensorrt_plan_needs_a_gpu_without_a_config(tmp_path):
    write_model(tmp_path, "model", None, {"1/model.plan": b"plan"})
    assert plan(tmp_path, {}).units[0].placement.gpus == 1


def test_each_ensemble_has_its_steps_and_their_resources(tmp_path):
    gpu = "instance_group [{kind: KIND_GPU}]"
    steps = {"shared": "", "a": gpu, "b": gpu, "alone": ""}
    ensembles = {"inner": chain("shared", "a"), "outer": chain("inner", "b", "b"), "other": chain("shared")}
    units = plan(tmp_path, steps | ensembles).units
    assert [(unit.models, unit.placement.cpus, unit.placement.gpus) for unit in units] == [
        (("alone",), 1, 0),
        (("other", "shared"), 1, 0),
        (("outer", "inner", "b", "shared", "a"), 3, 1),
    ]


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_python_model_has_the_models_that_it_is_seen_to_call(tmp_path, start):
    script = start + 'pb.InferenceRequest(\r\n    model_name="coded")\r\npb.Tensor("tensor")\r\n'
    configs = dict.fromkeys(("coded", "configured", "tensor"), "")
    configs["caller"] = 'parameters {key: "next" value {string_value: "configured"}}'
    found = groups(tmp_path, configs, scripts={"caller": script, "tensor": "not python ("})
    assert found == [("caller", "configured", "coded"), ("tensor",)]


def test_models_that_call_each_other_are_one_unit_under_the_name_that_has_flags(tmp_path):
    scripts = {"a": 'call(model_name="b")', "b": 'call(model_name="a")'}
    assert groups(tmp_path, {"a": "", "b": ""}, "--placement=b,cpus=1", scripts=scripts) == [("b", "a")]


def test_flags_choose_models_and_override_their_needs(tmp_path):
    flags = "--model-control-mode=explicit --load-model=a --load-model=d --placement=gpus=0.5 --placement a,with=b,c"
    flags += " --placement=a,gpus=2 --placement=a,min_replicas=20"
    a, d = plan(tmp_path, dict.fromkeys("abcde", ""), *flags.split()).units
    assert (a.models, a.placement.cpus, a.placement.gpus, a.placement.max_replicas) == (("a", "b", "c"), 3, 2, 20)
    assert (d.models, d.placement.gpus) == (("d",), 0.5)


def test_a_faulty_config_costs_its_callers_and_nothing_else(tmp_path):
    configs = {"bad": "max_bach_size: 1", "good": "", "both": chain("good", "bad")}
    with pytest.raises(despina.Error, match=r"config.pbtxt:1: unknown field 'max_bach_size'"):
        plan(tmp_path, configs)
    found = plan(tmp_path, {}, "--exit-on-error=false")
    assert ([unit.models for unit in found.units], sorted(found.faults)) == ([("good",)], ["bad", "both"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--placement=cpu=1", "no option 'cpu'; did you mean 'cpus'?"),
        ("--placement=cpus", "takes [MODEL,]KEY=VALUE"),
        ("--placement", "expected one argument"),
        ("--placement=cpus=nan", "cpus='nan' but takes a number from 0"),
        ("--placement=gpus=1.5", "a share of one, from 0.001, or whole ones"),
        ("--placement=max_replicas=0", "takes a whole number above 0"),
        ("--placement=min_replicas=3 --placement=max_replicas=2", "min_replicas=3, above max_replicas=2"),
        ("--placement=pipelin,cpus=1", "which no repository has; did you mean 'pipeline'?"),
        ("--placement=pipeline,with=nothing", "'nothing', which no repository has"),
        ("--placement=with=step", "needs a model before 'with'"),
        ("--placement=step,gpus=1", "'step', which runs inside the replicas of 'pipeline'"),
        ("--ray-name=a.b", "takes up to 64 letters"),
        ("--model-control-mode=poll", "fixed at its start"),
        ("--model-control-mode=explicit", "needs --load-model"),
        ("--load-on-demand", "min_replicas=0"),
        ("--allow-client-shm=true", "another node"),
        ("--frontends=2", "--join"),
        ("--trace-config=triton,file=trace.json", "mode=opentelemetry"),
        ("--trace-file=trace.json", "mode=opentelemetry"),
        ("--disable-plugin=cache --cache-config=local,size=1024", "disabled plugins: cache"),
        ("--disable-plugin=cloud_storage s3://models", "disabled plugins: cloud_storage"),
        ("--http-prot=1", "did you mean '--http-port'?"),
    ],
)
def test_a_wrong_flag_is_named(tmp_path, flags, message):
    with pytest.raises(despina.Error) as caught:
        plan(tmp_path, {"step": "", "pipeline": chain("step")}, *flags.split())
    assert message in caught.value.message


def test_replicas_get_absolute_paths_and_no_flag_of_the_ports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = read_flags(
        ["one", "--model-repository=two", "--model-repository=s3://three", "--http-port=9", "--hosting=thread"]
    )
    assert flags.line.paths == [str(tmp_path / "one")]
    repositories = [str(tmp_path / "two"), "s3://three"]
    assert flags.replica_options == {"model_repository": repositories, "hosting": ["thread"], "log_info": True}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--numpy=1 --allow-requirements", {"numpy": ["1"], "allow_requirements": True}),
        ("--metrics-port=9 --allow-metrics --metrics-interval-ms=5", {"metrics_interval_ms": 5}),
        ("--metrics-port=9 --allow-metrics=false", {}),
        ("--http-restricted-api=inference:key=secret --frontends=1 --load-on-demand=false", {}),
        ("--disable-plugin=tracing --disable-plugin=metrics", {"disable_plugin": ["tracing", "metrics"]}),
        ("--store-port=1 --admin-port=2", {"store_port": 1}),
        ("--echo-port=3 --password=secret", {}),
    ],
)
def test_a_plugins_flags_go_to_the_replicas_if_they_act_there(tmp_path, monkeypatch, flags, expected):
    package = {
        "store-1.dist-info/METADATA": "Name: store\nVersion: 1\n",
        "store-1.dist-info/entry_points.txt": "[despina]\nstore = store_plugin\necho = support.port_plugin\n",
        "store_plugin.py": STORE_PLUGIN,
    }
    monkeypatch.syspath_prepend(write_model(tmp_path, "site", None, package))
    found = read_flags(["models", *flags.split()]).replica_options
    assert found == {"log_info": True, "model_repository": []} | expected


def test_a_replica_refuses_an_authenticator_that_the_frontend_would_lack(tmp_path):
    class State:
        @hookimpl
        def despina_authenticator(self):
            return None

    class Guard:
        @hookimpl
        def despina_configure(self):
            return State()

    with pytest.raises(despina.Error, match=r"plugin 'Guard' .* has the hook despina_authenticator on the object"):
        despina.Server(tmp_path, plugins=[Guard(), ReplicaPlugin()]).start()


def test_the_help_and_the_manual_have_every_key(pytestconfig):
    manual = (pytestconfig.rootpath / "docs/operating/ray.md").read_text()
    assert [key for key in KEYS if key not in USAGE or f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("outer", "route", "route6", "reason"),
    [
        ("net:[1]", "", "0 0 lo", ""),
        ("", "", "", "not a network namespace"),
        ("net:[2]", "", "", "not a network namespace"),
        ("net:[1]", "eth0 00000000", "", "a route out, through eth0"),
        ("net:[1]", "", "0 0 eth1", "a route out, through eth1"),
    ],
)
def test_the_guard_passes_only_a_new_network_with_no_route(tmp_path, monkeypatch, outer, route, route6, reason):
    proc = write_model(tmp_path, "proc", None, {"net/route": f"Iface\n{route}", "net/ipv6_route": route6, "ns/pid": ""})
    os.symlink("net:[2]", proc / "ns/net")
    monkeypatch.setenv("OUTER_NETWORK", outer)
    assert reason in exposure(proc) and bool(reason) == bool(exposure(proc))
