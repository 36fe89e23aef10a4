"""Defaults, faults and warnings. What loads and what does not follows Triton 2.51, except where a comment says so."""

import copy

import pytest

from despina.config import fill_defaults, normalise, read_config, validate, warnings

FP32 = "data_type: TYPE_FP32"
X = f'input {{ name: "x" {FP32} dims: 4 }} '
Y = f'output {{ name: "y" {FP32} dims: 4 }} '
BASE = f"max_batch_size: 8 {X} {Y}"
STEP = 'step { model_name: "a" model_version: -1 input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }'
ENSEMBLE = f'{BASE} platform: "ensemble" ensemble_scheduling {{ {STEP} }} '
PAIR = "int32_false_true: [ 0, 1 ]"
LEVELS = "priority_levels: 2 default_priority_level: 1"
DELAY = "timeout_action: DELAY default_timeout_microseconds: 5"
CONTROL = "sequence_batching.control_input"
INITIAL = "sequence_batching.state[0].initial_state"
SAMPLE = "model_warmup[0].inputs[x]"


def tensor(fields):
    return f'max_batch_size: 8 input {{ name: "x" {FP32} {fields} }}'


def block(name):
    return lambda *fields: f"{BASE} {name} {{ {' '.join(fields)} }} "


dynamic, sequence, group = block("dynamic_batching"), block("sequence_batching"), block("instance_group")
batch_input, batch_output = block("batch_input"), block("batch_output")


def control(fields, name="c"):
    return f'control_input {{ name: "{name}" control {{ {fields} }} }}'


def state(*initial, dims="[ -1, 2 ]"):
    blocks = " ".join(f"initial_state {{ {fields} }}" for fields in initial)
    return f'state {{ input_name: "i" output_name: "o" {FP32} dims: {dims} {blocks} }}'


def warmup(given=f"{FP32} dims: 4 zero_data: true", rows=1):
    return f'model_warmup {{ batch_size: {rows} inputs {{ key: "x" value {{ {given} }} }} }}'


@pytest.fixture
def complete(tmp_path):
    def complete(text, gpus=(), **options):
        (tmp_path / "config.pbtxt").write_text(f'name: "m" {text}')
        return fill_defaults(read_config(tmp_path / "config.pbtxt").config, gpus=gpus, cpu_instances=2, **options)

    return complete


def test_what_is_always_filled(complete):
    config = complete("")
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    assert config["optimization"]["input_pinned_memory"] == {"enable": True}
    assert config["optimization"]["output_pinned_memory"] == {"enable": True}
    assert config == normalise(config)


def test_what_is_written_is_kept(complete):
    config = complete(
        dynamic("preferred_batch_size: 2") + "version_policy { all {} } optimization { input_pinned_memory {} }"
    )
    assert config["version_policy"] == {"all": {}}
    assert config["optimization"]["input_pinned_memory"] == {"enable": False}
    assert config["dynamic_batching"]["preferred_batch_size"] == [2]


def test_scheduler_defaults(complete):
    assert complete(dynamic())["dynamic_batching"]["preferred_batch_size"] == [8]
    assert complete("dynamic_batching {}")["dynamic_batching"]["preferred_batch_size"] == []
    direct, oldest = (complete(text)["sequence_batching"] for text in (sequence(), sequence("oldest {}")))
    assert direct["max_sequence_idle_microseconds"] == 1_000_000
    assert "direct" not in direct, "Triton leaves the default strategy unnamed"
    assert oldest["oldest"]["preferred_batch_size"] == [8]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", {}, [("m", "KIND_CPU", 2, [])]),
        ("", {"gpus": [0, 1]}, [("m", "KIND_GPU", 1, [0, 1])]),
        ("", {"gpus": [0, 1], "auto_gpu": False}, [("m", "KIND_CPU", 2, [])]),
        (group("gpus: 1 count: 3"), {"gpus": [0, 1]}, [("m_0", "KIND_GPU", 3, [1])]),
        (group("kind: KIND_GPU"), {"gpus": [0], "auto_gpu": False}, [("m_0", "KIND_GPU", 1, [0])]),
        (
            'instance_group [ { name: "a" count: 1 }, { kind: KIND_MODEL count: -1 } ]',
            {},
            [("a", "KIND_CPU", 1, []), ("m_1", "KIND_MODEL", 1, [])],
        ),
        (ENSEMBLE, {"gpus": [0]}, []),
    ],
)
def test_instance_groups(complete, text, options, expected):
    groups = complete(text, **options)["instance_group"]
    assert [(each["name"], each["kind"], each["count"], each["gpus"]) for each in groups] == expected


def test_filling_is_pure_and_settles():
    config = normalise({"name": "m", "max_batch_size": 4, "input": [{"name": "x"}], "sequence_batching": {}})
    before = copy.deepcopy(config)
    filled = fill_defaults(config, gpus=[0], cpu_instances=1)
    assert config == before != filled
    assert fill_defaults(filled, gpus=[0], cpu_instances=1) == filled


@pytest.mark.parametrize(
    "text",
    [
        "",
        BASE + X,
        ENSEMBLE,
        tensor("dims: 1 reshape {}"),
        tensor("dims: [ -1, 4 ] reshape { shape: [ -1, 2, 2 ] }"),
        tensor("dims: -1 reshape { shape: [ 1, -1 ] }"),
        tensor("dims: [ 3, 2, 2 ] format: FORMAT_NCHW"),
        BASE + "version_policy {}",
        BASE + "version_policy { specific { versions: [ 1, -1, 1 ] } }",
        BASE + 'instance_group [ { name: "a" }, { name: "a" passive: true } ]',
        group('rate_limiter { resources { name: "r" count: 1 } priority: 2 }'),
        dynamic("preferred_batch_size: [ 4, 2, 2 ]"),
        dynamic("default_priority_level: 3 priority_queue_policy { key: 3 value {} }"),
        dynamic(LEVELS, f"priority_queue_policy {{ key: 2 value {{ {DELAY} }} }}"),
        dynamic("preserve_ordering: true default_queue_policy { timeout_action: DELAY }"),
        sequence("oldest { max_candidate_sequences: -1 } iterative_sequence: true"),
        sequence(control(PAIR, "x"), control("kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING")),
        sequence(state(f"{FP32} dims: [ 0, 2 ] zero_data: true")),
        sequence(state(dims="[]")),
        batch_input('target_name: "t" data_type: TYPE_INT32 source_input: "x"'),
        batch_output('target_name: "y" source_input: "x"'),
        BASE + warmup(rows=8),
        X + warmup(),
        BASE + warmup("dims: -1", rows=0),
        BASE + 'response_cache { enable: true } metric_tags { key: "1a" value: "é" } model_repository_agents {}',
        BASE + 'default_model_filename: "onnx/a..b.onnx"',
        # Triton refuses these two, for no reason that holds here.
        f'input {{ name: "x" {FP32} dims: 1 reshape {{}} }}',
        ENSEMBLE.replace('input_map { key: "x" value: "x" }', ""),
    ],
)
def test_what_loads(complete, text):
    assert validate(complete(text), gpus=[]) == []


@pytest.mark.parametrize(
    ("text", "field", "message"),
    [
        ("max_batch_size: -1", "max_batch_size", "0 or more"),
        (f"input {{ {FP32} dims: 1 }}", "input[0]", "has no 'name'"),
        ('output { name: "y" dims: 1 }', "output[0].data_type", "output 'y' has no 'data_type'"),
        (tensor(""), "input[0].dims", "has no 'dims'"),
        (tensor("dims: 0"), "input[0].dims", "at least 1"),
        (tensor("dims: 4 reshape { shape: -2 }"), "input[0].reshape", "at least 1"),
        (tensor("dims: 4 reshape { shape: 5 }"), "input[0].reshape", "different numbers of elements"),
        (tensor("dims: 2 reshape {}"), "input[0].reshape", "different numbers of elements"),
        (tensor("dims: [ -1, 4 ] reshape { shape: [ 4, -1 ] }"), "input[0].reshape", "around the variable"),
        (tensor("dims: [ -1, -1 ] reshape { shape: -1 }"), "input[0].reshape", "numbers of variable dimensions"),
        (tensor("dims: 4 format: FORMAT_NHWC"), "input[0].format", "needs 3 dims"),
        (tensor("dims: 4 is_shape_tensor: true"), "input[0].is_shape_tensor", "not supported by this model's backend"),
        ("version_policy { latest {} }", "version_policy.latest", "1 or more"),
        ("version_policy { specific {} }", "version_policy.specific", "lists no versions"),
        (group("kind: KIND_GPU"), "instance_group[0].kind", "no GPUs are available"),
        (group("gpus: 0"), "instance_group[0].gpus", "asks for GPU 0 but no GPUs are available"),
        (group("kind: KIND_MODEL gpus: 0"), "instance_group[0].gpus", "only KIND_GPU takes"),
        (dynamic("preferred_batch_size: [ 8, 9 ]"), "dynamic_batching.preferred_batch_size[1]", "max_batch_size (8)"),
        ("dynamic_batching { preferred_batch_size: 1 }", "dynamic_batching.preferred_batch_size[0]", "left out"),
        (dynamic("priority_levels: 2"), "dynamic_batching.default_priority_level", "is not set"),
        (dynamic(LEVELS, "priority_queue_policy { key: 3 }"), "dynamic_batching.priority_queue_policy[3]", "from 1"),
        (dynamic(LEVELS, "preserve_ordering: true"), "dynamic_batching.preserve_ordering", "only one priority"),
        (
            dynamic(f"preserve_ordering: true default_queue_policy {{ {DELAY} }}"),
            "dynamic_batching.default_queue_policy.timeout_action",
            "reorders",
        ),
        (sequence("oldest { preferred_batch_size: 0 }"), "sequence_batching.oldest.preferred_batch_size[0]", "from 1"),
        (
            sequence("direct { minimum_slot_utilization: 1.5 }"),
            "sequence_batching.direct.minimum_slot_utilization",
            "from 0 to 1",
        ),
        (sequence(control(PAIR, "")), f"{CONTROL}[0]", "has no 'name'"),
        (sequence(control("")), f"{CONTROL}[0].control[0]", "exactly one of"),
        (sequence(control(f"{PAIR} fp32_false_true: [ 0, 1 ]")), f"{CONTROL}[0].control[0]", "exactly one of"),
        (sequence(control("bool_false_true: true")), f"{CONTROL}[0].control[0].bool_false_true", "two values"),
        (sequence(control(PAIR), control(PAIR, "d")), f"{CONTROL}[1].control[0].kind", "second of kind"),
        (sequence(control(PAIR), control(f"kind: CONTROL_SEQUENCE_END {PAIR}")), f"{CONTROL}[1].name", "twice"),
        (sequence(control(f"kind: CONTROL_SEQUENCE_CORRID {FP32}")), f"{CONTROL}[0].control[0].data_type", "UINT64"),
        (
            sequence(control(f"kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_INT32 {PAIR}")),
            f"{CONTROL}[0].control[0]",
            "takes no int32_false_true",
        ),
        (sequence(state(f"{FP32} dims: [ 1, 2 ]")), f"{INITIAL}[0]", "needs zero_data or data_file"),
        (sequence(state(f"{FP32} dims: [ -1, 2 ] zero_data: true")), f"{INITIAL}[0].dims", "fixed sizes"),
        (sequence(state(f"{FP32} dims: [ 1, 3 ] zero_data: true")), f"{INITIAL}[0].dims", "that fit [-1,2]"),
        (sequence(state("dims: [ 1, 2 ] zero_data: true")), f"{INITIAL}[0].data_type", "TYPE_FP32"),
        (sequence(state(f"{FP32} dims: [ 1, 2 ] zero_data: true", "")), f"{INITIAL}[1]", "more than one"),
        (batch_input('data_type: TYPE_INT64 source_input: "x"'), "batch_input[0].data_type", "TYPE_INT32 or"),
        (batch_input(FP32), "batch_input[0].source_input", "needs one"),
        (batch_input(FP32, 'source_input: "X"'), "batch_input[0].source_input", "did you mean 'x'?"),
        (batch_output('target_name: "z" source_input: "x"'), "batch_output[0].target_name", "not an output"),
        (batch_output('source_input: "x"'), "batch_output[0].target_name", "needs a 'target_name'"),
        (BASE + warmup(rows=9), "model_warmup[0].batch_size", "max_batch_size is 8"),
        (BASE + "model_warmup { batch_size: 1 }", "model_warmup[0]", "lacks input 'x'"),
        (BASE + warmup(f"{FP32} dims: 4"), SAMPLE, "needs one of zero_data"),
        (BASE + warmup("dims: 4 zero_data: true"), SAMPLE, "has no 'data_type'"),
        (BASE + warmup("data_type: TYPE_INT8 dims: 4 zero_data: true"), f"{SAMPLE}.data_type", "takes TYPE_FP32"),
        (BASE + warmup(f"{FP32} dims: -1 zero_data: true"), f"{SAMPLE}.dims", "fixed sizes"),
        (BASE + warmup(f"{FP32} dims: 5 zero_data: true"), f"{SAMPLE}.dims", "needs [4]"),
        ("response_cache { enable: true } model_transaction_policy { decoupled: true }", "response_cache", "decoupled"),
        (sequence() + "response_cache { enable: true }", "response_cache", "sequence_batching"),
        ('metric_tags { key: "a-b" value: "c" }', "metric_tags[a-b]", "only letters, digits"),
        ('platform: "ensemble"', "platform", "needs an 'ensemble_scheduling'"),
        (ENSEMBLE.replace('"ensemble"', '"other"'), "platform", "needs platform 'ensemble'"),
        (ENSEMBLE + "instance_group {}", "instance_group", "belongs in its steps"),
        (ENSEMBLE + warmup(), "model_warmup", "belongs in its steps"),
        (ENSEMBLE.replace(STEP, ""), "ensemble_scheduling", "has no 'step'"),
        (ENSEMBLE.replace('model_name: "a"', ""), "ensemble_scheduling.step[0]", "has no 'model_name'"),
        (ENSEMBLE.replace('value: "y"', ""), "ensemble_scheduling.step[0].output_map[y]", "needs a 'key'"),
        # Triton loads the rest: they are ambiguous, cannot run, reach outside the model, or are not built here.
        (X + X.replace("4", "5"), "input[1].name", "listed twice"),
        (sequence(state(), state(dims="3")), "sequence_batching.state[1].input_name", "listed twice"),
        (sequence(state().replace(FP32, "")), "sequence_batching.state[0]", "has no 'data_type'"),
        (sequence(state(dims="-2")), "sequence_batching.state[0].dims", "only -1"),
        ('default_model_filename: "../a"', "default_model_filename", "must be relative"),
        ('cc_model_filenames { key: "8.0" value: "/a" }', "cc_model_filenames[8.0]", "must be relative"),
        (Y.replace("dims", 'label_filename: "a/../../b" dims'), "output[0].label_filename", "must be relative"),
        (BASE + warmup(f'{FP32} dims: 4 input_data_file: "/a"'), f"{SAMPLE}.input_data_file", "must be relative"),
        (sequence(state(f'{FP32} dims: [ 1, 2 ] data_file: ".."')), f"{INITIAL}[0].data_file", "must be relative"),
    ],
)
def test_what_is_refused(complete, text, field, message):
    (fault,) = validate(complete(text), gpus=[])
    assert fault.field == field
    assert message in fault.message


def test_an_unknown_gpu_is_named_with_the_known_ones(complete):
    assert validate(complete(group("gpus: 1"), [0, 1]), gpus=[0, 1]) == []
    (fault,) = validate(complete(group("kind: KIND_GPU gpus: 2"), [0, 1]), gpus=[0, 1])
    assert fault.message == "instance group 'm_0' asks for GPU 2 but the visible GPUs are 0, 1"


def test_every_fault_is_found_in_one_pass(complete):
    config = complete('input { name: "x" } instance_group { kind: KIND_GPU } dynamic_batching { priority_levels: 2 }')
    assert [fault.field for fault in validate(config, gpus=[])] == [
        "input[0].data_type",
        "input[0].dims",
        "instance_group[0].kind",
        "dynamic_batching.default_priority_level",
    ]


def test_a_backend_may_take_shape_tensors(complete):
    config = complete(tensor("dims: 4 is_shape_tensor: true"))
    assert validate(config, gpus=[], acted_on=["input.is_shape_tensor"]) == []


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (BASE + warmup(), []),
        ('backend: "a" runtime: "libtriton_a.so" optimization { graph {} cuda {} } model_metrics {}', []),
        ('instance_group [ {}, { host_policy: "a" }, { host_policy: "b" } ]', ["instance_group[1].host_policy"]),
        (
            "optimization { priority: PRIORITY_MAX eager_batching: true }",
            ["optimization.eager_batching", "optimization.priority"],
        ),
        ('model_operations { op_library_filename: "a" }', ["model_operations.op_library_filename"]),
        (sequence("state { use_growable_memory: true }"), ["sequence_batching.state[0].use_growable_memory"]),
        ('runtime: "other.py"', ["runtime"]),
        (ENSEMBLE + "batch_input {}", ["batch_input"]),
        (dynamic("default_priority_level: 1"), ["dynamic_batching.default_priority_level"]),
        (BASE + warmup(rows=0), ["model_warmup[0]"]),
    ],
)
def test_what_does_nothing_is_warned_about(complete, text, fields):
    assert [warning.field for warning in warnings(complete(text))] == fields


def test_what_the_backend_acts_on_is_not_warned_about(complete):
    config = complete(group('profile: "0"') + "optimization { graph { level: 1 } cuda { graphs: true } }")
    assert len(warnings(config)) == 3
    left = warnings(config, acted_on=["optimization.graph", "instance_group.profile", "optimization.cuda.graph"])
    assert [warning.field for warning in left] == ["optimization.cuda.graphs"]
