"""The effects of the config fields that no other test observes."""

import json

import numpy as np
import pytest
import tritonclient.grpc
from support.traffic import TENSORS, python_model, results, serve
from support.triton import wait_until
from tritonclient.utils import InferenceServerException

from despina import Error
from despina.testing import write_model

FOREVER = 600_000_000
# Tells what it was given at its start, and every batch so far.
DIARY = """
import json
import numpy as np
import triton_python_backend_utils as pb

class TritonPythonModel:
    def initialize(self, args):
        self.args, self.batches = args, []
        pb.Logger.log_info("built {model_instance_name} as {model_instance_kind}".format(**args))

    def execute(self, requests):
        arrays = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        self.batches.append([{name: [a.dtype.name, a.tolist()] for name, a in each.items()} for each in arrays])
        if self.args["model_name"] == "cold":
            raise ValueError("not today")
        report = json.dumps(dict(self.args, batches=self.batches))
        return [pb.InferenceResponse([pb.Tensor("REPORT", np.array([[report]], object))]) for _ in requests]
"""


@pytest.fixture(scope="module")
def traffic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    (folder / "models").mkdir()
    flags = ("--model-control-mode=explicit", "--hosting=thread", "--rate-limit=execution_count")
    with serve("despina", folder, {}, *flags, "--exit-timeout-secs=1") as traffic:
        yield traffic


def load(traffic, name, model, files=None):
    write_model(traffic.folder / "models", name, model[0], model[1] | (files or {}))
    traffic.grpc.load_model(name)


def diary(config, tensors=TENSORS):
    return python_model(config, DIARY, tensors)


def test_a_name_must_be_the_folders(traffic):
    load(traffic, "right", diary('name: "right"'))
    with pytest.raises(InferenceServerException, match=r"config.pbtxt:\d+: .*'other'"):
        load(traffic, "wrong", diary('name: "other"'))


def test_tensors_are_declared_and_held_to_it(traffic):
    tensors = """
        input { name: "A" data_type: TYPE_INT8 dims: 2 }
        input { name: "B" data_type: TYPE_INT8 dims: 2 optional: true }
        output { name: "REPORT" data_type: TYPE_STRING dims: 1 }
    """
    load(traffic, "declared", diary("max_batch_size: 2", tensors))
    (output,) = traffic.grpc.get_model_metadata("declared").outputs
    assert (output.name, output.datatype, output.shape) == ("REPORT", "BYTES", [-1, 1])
    fits = np.int8([[1, 2]])
    assert traffic.ask("declared", {"A": fits})["batches"] == [[{"A": ["int8", [[1, 2]]]}]]
    for inputs in ({"B": fits}, {"A": np.int16(fits)}, {"A": fits[:, :1]}, {"A": fits.repeat(3, 0)}):
        assert traffic.ask("declared", inputs).code == "INVALID_ARGUMENT"


def test_labels_for_clients_are_served_with_the_config(traffic):
    """Triton does no more with them. Its image client reads the format."""
    tensors = TENSORS.replace("dims: -1", "dims: [3, 2, 2] format: FORMAT_NCHW")
    initial = 'initial_state { name: "zeros" data_type: TYPE_INT8 dims: 1 zero_data: true }'
    state = f'state {{ input_name: "a" output_name: "b" data_type: TYPE_INT8 dims: 1 {initial} }}'
    load(traffic, "labelled", diary(f"sequence_batching {{ {state} }}", tensors))
    config = traffic.grpc.get_model_config("labelled").config
    assert config.input[0].format == tritonclient.grpc.model_config_pb2.ModelInput.FORMAT_NCHW
    assert config.sequence_batching.state[0].initial_state[0].name == "zeros"


def test_parameters_reach_the_model(traffic):
    load(traffic, "told", diary('max_batch_size: 1 parameters { key: "colour" value { string_value: "écru" } }'))
    assert json.loads(traffic.ask("told", 1)["model_config"])["parameters"] == {"colour": {"string_value": "écru"}}


def test_instances_are_named_counted_and_placed_and_passive_ones_rest(traffic):
    groups = (
        'instance_group [{ name: "idle" count: 2 kind: KIND_CPU passive: true }, { name: "busy" kind: KIND_MODEL }]'
    )
    load(traffic, "grouped", python_model(f"max_batch_size: 1 {groups}"))
    with traffic.holding("grouped") as held:
        waiting = traffic.enqueue("grouped", 1)
    assert [report["instance"] for report in results([held, waiting])] == ["busy_0"] * 2
    load(traffic, "placed", diary(groups))
    built = [line.partition("built ")[2].rstrip('"') for line in traffic.server.log.splitlines()]
    assert {"idle_0 as CPU", "idle_1 as CPU", "busy_0 as MODEL"} == {
        each for each in built if each[:4] in ("idle", "busy")
    }


def test_a_resource_is_counted_per_device_or_for_all(traffic):
    """core/tests/scheduling/test_limiter.py has the counting, which takes two GPUs."""
    group = 'instance_group {{ rate_limiter {{ resources {{ name: "R" count: 1 global: {} }} }} }}'
    load(traffic, "everywhere", diary(group.format("true")))
    with pytest.raises(InferenceServerException, match="both as global and per device"):
        load(traffic, "apart", diary(group.format("false")))


def test_warm_up_runs_its_samples_before_the_model_serves(traffic):
    def sample(data, rows=1, count=1):
        given = f'inputs {{ key: "X" value {{ data_type: TYPE_INT32 dims: 64 {data} }} }}'
        return f"model_warmup {{ batch_size: {rows} count: {count} {given} }}"

    samples = sample("zero_data: true", 2, 3) + sample('input_data_file: "x"') + sample("random_data: true")
    load(traffic, "warm", diary(f"max_batch_size: 2 {samples}"), {"warmup/x": np.arange(64, dtype="<i4").tobytes()})
    *zeros, from_file, (random,), _ = traffic.ask("warm", 1)["batches"]
    assert zeros == [[{"X": ["int32", [[0] * 64]]}] * 2] * 3
    assert from_file == [{"X": ["int32", [list(range(64))]]}]
    assert len(set(random["X"][1][0])) > 1


def test_a_failed_warm_up_is_named(traffic):
    given = 'inputs { key: "X" value { data_type: TYPE_INT32 dims: 1 zero_data: true } }'
    with pytest.raises(InferenceServerException, match=r"'first light'.*not today"):
        load(traffic, "cold", diary(f'model_warmup {{ name: "first light" batch_size: 1 {given} }}'))


def test_a_step_runs_the_version_that_it_names(traffic):
    load(traffic, "member", diary("max_batch_size: 1 version_policy { all {} }"), {"2/model.py": DIARY})
    maps = 'input_map { key: "X" value: "IN" } output_map { key: "REPORT" value: "OUT" }'
    tensors = TENSORS.replace('"X"', '"IN"').replace('"REPORT"', '"OUT"')
    for version, runs in ((1, "1"), (-1, "2")):
        steps = f'ensemble_scheduling {{ step {{ model_name: "member" model_version: {version} {maps} }} }}'
        load(traffic, f"chain{runs}", (f'platform: "ensemble" max_batch_size: 1 {tensors} {steps}', {}))
        report = json.loads(traffic.ask(f"chain{runs}", {"IN": np.int32([[7]])})["OUT"].item())
        assert (report["model_version"], report["batches"]) == (runs, [[{"X": ["int32", [[7]]]}]])


def oldest(settings, extra=""):
    batching = f"sequence_batching {{ max_sequence_idle_microseconds: {FOREVER} oldest {{ {settings} }} }}"
    return python_model(f"max_batch_size: 4 {batching} {extra}")


def test_oldest_waits_for_its_preferred_size_and_has_only_so_many_candidates(traffic):
    load(
        traffic,
        "few",
        oldest(f"max_candidate_sequences: 2 preferred_batch_size: 2 max_queue_delay_microseconds: {FOREVER}"),
    )
    starts = [traffic.enqueue("few", x, sequence_id=x, sequence_start=True) for x in (1, 2)]
    assert [report["batch"] for report in results(starts)] == [[1, 2]] * 2
    later = [traffic.enqueue("few", x, sequence_id=x, sequence_start=True, sequence_end=True) for x in (3, 4)]
    ends = [traffic.enqueue("few", 10 * x, sequence_id=x, sequence_end=True) for x in (1, 2)]
    reports = results([*ends, *later])
    assert [sorted(report["batch"]) for report in reports] == [[10, 20]] * 2 + [[3, 4]] * 2
    assert reports[0]["started"] < reports[2]["started"]


def test_oldest_can_keep_the_order_across_instances(traffic):
    load(
        traffic, "ordered", oldest("max_candidate_sequences: 1 preserve_ordering: true", "instance_group { count: 2 }")
    )
    with traffic.holding("ordered", sequence_id=1, sequence_start=True):
        second = traffic.send("ordered", 2, sequence_id=2, sequence_start=True)
        wait_until(lambda: traffic.statistics("ordered").execution_count == 1)
        assert not second.done()
    assert results([second])[0]["X"] == [2]


def test_pytorch_says_what_needs_a_gpu(tmp_path, caplog):
    import torch
    from support.loader import instance_context, tensors
    from support.torch_models import scripted

    from despina_pytorch.model import TorchModel

    config = "optimization { priority: PRIORITY_MAX input_pinned_memory {} output_pinned_memory { enable: false } }"
    config += tensors("input", "x") + tensors("output", "y")
    TorchModel(instance_context(TorchModel, tmp_path, scripted(torch.nn.ReLU()), config)).close()
    warned = [message.split("'")[1] for message in caplog.messages if "has no GPU" in message]
    assert warned == ["optimization.priority", "optimization.input_pinned_memory", "optimization.output_pinned_memory"]


def test_tensorrt_holds_an_output_to_what_the_engine_says(tmp_path):
    from support.gpu_doubles.fixtures import on
    from support.tensorrt_models import DOUBLE, UP_TO_8, Bench

    with on("doubles") as machine, pytest.raises(Error, match="'y' is not a shape tensor in the engine"):
        bench = Bench(tmp_path, machine)
        bench.describe(bench.plan(DOUBLE, UP_TO_8), 'output { name: "y" is_shape_tensor: true }')
