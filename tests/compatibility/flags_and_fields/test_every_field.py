"""Every field of a model's config, down to the leaves, is acted on, warned about or refused."""

from pathlib import Path

import pytest
from support.python_models import TENSORS, source

from despina import Error, Server
from despina.discovery.backends import find_backends
from despina.schema import message_class
from despina.server.plugins import load_plugins
from despina.testing import write_model

BACKENDS = Path(__file__).parents[3] / "backends"

# A field joins this list when it gets a test of its effect, here or beside the feature that reads it.
ACTED_ON = """
    backend batch_input.data_type batch_input.kind batch_input.source_input batch_input.target_name batch_output.kind
    batch_output.source_input batch_output.target_name cc_model_filenames default_model_filename
    dynamic_batching.default_priority_level dynamic_batching.default_queue_policy.allow_timeout_override
    dynamic_batching.default_queue_policy.default_timeout_microseconds
    dynamic_batching.default_queue_policy.max_queue_size dynamic_batching.default_queue_policy.timeout_action
    dynamic_batching.max_queue_delay_microseconds dynamic_batching.preferred_batch_size
    dynamic_batching.preserve_ordering dynamic_batching.priority_levels
    dynamic_batching.priority_queue_policy.allow_timeout_override
    dynamic_batching.priority_queue_policy.default_timeout_microseconds
    dynamic_batching.priority_queue_policy.max_queue_size dynamic_batching.priority_queue_policy.timeout_action
    ensemble_scheduling.max_inflight_requests ensemble_scheduling.step.input_map ensemble_scheduling.step.model_name
    ensemble_scheduling.step.model_namespace ensemble_scheduling.step.model_version ensemble_scheduling.step.output_map
    input.allow_ragged_batch input.data_type input.dims input.format input.name input.optional input.reshape.shape
    instance_group.count instance_group.gpus instance_group.kind instance_group.name instance_group.passive
    instance_group.rate_limiter.priority instance_group.rate_limiter.resources.count
    instance_group.rate_limiter.resources.global instance_group.rate_limiter.resources.name max_batch_size metric_tags
    model_metrics.metric_control.histogram_options.buckets model_metrics.metric_control.metric_identifier.family
    model_repository_agents.agents.name model_repository_agents.agents.parameters model_transaction_policy.decoupled
    model_warmup.batch_size model_warmup.count model_warmup.inputs.data_type model_warmup.inputs.dims
    model_warmup.inputs.input_data_file model_warmup.inputs.random_data model_warmup.inputs.zero_data model_warmup.name
    name output.data_type output.dims output.label_filename output.name output.reshape.shape parameters.string_value
    platform response_cache.enable sequence_batching.control_input.control.bool_false_true
    sequence_batching.control_input.control.data_type sequence_batching.control_input.control.fp32_false_true
    sequence_batching.control_input.control.int32_false_true sequence_batching.control_input.control.kind
    sequence_batching.control_input.name sequence_batching.direct.max_queue_delay_microseconds
    sequence_batching.direct.minimum_slot_utilization sequence_batching.iterative_sequence
    sequence_batching.max_sequence_idle_microseconds sequence_batching.oldest.max_candidate_sequences
    sequence_batching.oldest.max_queue_delay_microseconds sequence_batching.oldest.preferred_batch_size
    sequence_batching.oldest.preserve_ordering sequence_batching.state.data_type sequence_batching.state.dims
    sequence_batching.state.initial_state.data_file sequence_batching.state.initial_state.data_type
    sequence_batching.state.initial_state.dims sequence_batching.state.initial_state.name
    sequence_batching.state.initial_state.zero_data sequence_batching.state.input_name
    sequence_batching.state.output_name version_policy.all version_policy.latest.num_versions
    version_policy.specific.versions
"""

_STATE = 'sequence_batching {{ state {{ input_name: "a" output_name: "b" data_type: TYPE_FP32 dims: 1 {}: true }} }}'
_ACCELERATOR = 'optimization {{ execution_accelerators {{ {}_execution_accelerator {{ name: "a" }} }} }}'
# Unless the model's backend claims one, each gets a warning, which covers all that is inside the field.
WARNED = {
    "instance_group.host_policy": 'instance_group { host_policy: "a" }',
    "instance_group.profile": 'instance_group { profile: "0" }',
    "instance_group.secondary_devices": "instance_group { secondary_devices {} }",
    "model_operations.op_library_filename": 'model_operations { op_library_filename: "a.so" }',
    "optimization.cuda.busy_wait_events": "optimization { cuda { busy_wait_events: true } }",
    "optimization.cuda.graph_spec": "optimization { cuda { graph_spec {} } }",
    "optimization.cuda.graphs": "optimization { cuda { graphs: true } }",
    "optimization.cuda.output_copy_stream": "optimization { cuda { output_copy_stream: true } }",
    "optimization.eager_batching": "optimization { eager_batching: true }",
    "optimization.execution_accelerators.cpu_execution_accelerator": _ACCELERATOR.format("cpu"),
    "optimization.execution_accelerators.gpu_execution_accelerator": _ACCELERATOR.format("gpu"),
    "optimization.gather_kernel_buffer_threshold": "optimization { gather_kernel_buffer_threshold: 1 }",
    "optimization.graph.level": "optimization { graph { level: 1 } }",
    "optimization.input_pinned_memory": "optimization { input_pinned_memory { enable: false } }",
    "optimization.output_pinned_memory": "optimization { output_pinned_memory { enable: false } }",
    "optimization.priority": "optimization { priority: PRIORITY_MIN }",
    "runtime": 'runtime: "other"',
    "sequence_batching.state.use_growable_memory": _STATE.format("use_growable_memory"),
    "sequence_batching.state.use_same_buffer_for_input_output": _STATE.format("use_same_buffer_for_input_output"),
}
# These would change answers, so they are refused unless the backend claims them.
REFUSED = {
    f"{side}.{name}": f'{side} {{ name: "S" data_type: TYPE_INT32 dims: 1 {name}: true }}'
    for side in ("input", "output")
    for name in ("is_non_linear_format_io", "is_shape_tensor")
}
# The core neither warns about nor refuses what a backend claims in its spec, so the backend must account for it.
CLAIMED = """
    onnxruntime:model_operations onnxruntime:optimization.execution_accelerators onnxruntime:optimization.graph
    pytorch:model_operations pytorch:runtime tensorrt:input.is_shape_tensor tensorrt:instance_group.profile
    tensorrt:instance_group.secondary_devices tensorrt:optimization.execution_accelerators
    tensorrt:output.is_shape_tensor
""" + " ".join(
    f"{backend}:optimization.{name}"
    for backend in ("onnxruntime", "pytorch", "tensorrt")
    for name in ("cuda", "eager_batching", "input_pinned_memory", "output_pinned_memory", "priority")
)
_SCATTER = 'batch_output { target_name: "Y" source_input: "X" }'
_COUNT = 'batch_input { target_name: "n" data_type: TYPE_INT32 source_input: "X" }'
_START = 'control_input { name: "a" control { int32_false_true: [0, 1] data_type: TYPE_FP32 } }'
# Fields that are acted on, but not in these surroundings.
IDLE = {
    _COUNT: "'batch_input' has no effect: this backend gets each request of a batch apart",
    _SCATTER: "'batch_output' has no effect: this backend gets each request of a batch apart",
    "instance_group { rate_limiter { priority: 2 } }": "'rate_limiter' has no effect without --rate-limit",
    "response_cache { enable: true }": "the server was started without --cache-config",
    "dynamic_batching { default_priority_level: 1 }": "has no effect without 'priority_levels'",
    f"sequence_batching {{ {_START} }}": "'data_type' has no effect on CONTROL_SEQUENCE_START",
    'model_metrics { metric_control { metric_identifier { family: "a" } } }': "has no effect on 'a'",
}


def leaves(message, prefix=""):
    for field in message.fields:
        inner = field.message_type
        if inner is not None and inner.GetOptions().map_entry:
            inner = inner.fields_by_name["value"].message_type
        if inner is not None and inner.fields:
            yield from leaves(inner, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def test_each_field_is_acted_on_warned_about_or_refused():
    """core/tests/schema holds the descriptor to tritonclient's."""
    fields = list(leaves(message_class("ModelConfig").DESCRIPTOR))
    warned = [field for field in fields for block in WARNED if f"{field}.".startswith(f"{block}.")]
    assert sorted([*ACTED_ON.split(), *warned, *REFUSED]) == sorted(fields)


def test_the_backends_claim_only_the_listed_fields():
    ours = [spec for spec in find_backends(load_plugins()).specs if (BACKENDS / spec.name).exists()]
    assert sorted(CLAIMED.split()) == sorted(f"{spec.name}:{field}" for spec in ours for field in spec.fields)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    options = {"model_control_mode": "explicit", "hosting": "thread", "host": "127.0.0.1", "metrics_port": 0}
    with Server(model_repository=models, **options) as server:
        server.models = models
        yield server


@pytest.fixture
def warnings_of(server, caplog):
    def load(config, head='backend: "python"'):
        name = f"model{len(list(server.models.iterdir()))}"
        write_model(server.models, name, f"{head} {TENSORS} {config}", {"1/model.py": source("def execute(*_): ...")})
        caplog.clear()
        server.load(name)
        return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]

    return load


def test_a_plain_config_gets_no_warning(warnings_of):
    assert warnings_of("optimization { input_pinned_memory { enable: true } } instance_group { rate_limiter {} }") == []


@pytest.mark.parametrize("field", WARNED)
def test_a_field_that_only_tunes_is_warned_about(warnings_of, field):
    (warning,) = warnings_of(WARNED[field])
    assert field in warning and "is ignored" in warning


@pytest.mark.parametrize("config", IDLE)
def test_a_field_that_lacks_what_it_needs_is_warned_about(warnings_of, config):
    (warning,) = warnings_of(config)
    assert IDLE[config] in warning


@pytest.mark.parametrize(
    ("field", "config", "step"),
    [
        ("default_model_filename", 'default_model_filename: "a"', ""),
        ("cc_model_filenames", 'cc_model_filenames { key: "9.0" value: "a" }', ""),
        ("batch_input", _COUNT, ""),
        ("batch_output", _SCATTER, ""),
        ("model_namespace", "", 'model_namespace: "a"'),
    ],
)
def test_a_field_that_an_ensemble_cannot_use_is_warned_about(server, warnings_of, field, config, step):
    member = f"for_{field}"
    write_model(server.models, member, f'backend: "python" {TENSORS}', {"1/model.py": source("def execute(*_): ...")})
    sides = {"X": "input", "Y": "output", "Z": "output"}
    maps = " ".join(f'{side}_map {{ key: "{name}" value: "{name}" }}' for name, side in sides.items())
    steps = f'ensemble_scheduling {{ step {{ model_name: "{member}" model_version: -1 {maps} {step} }} }}'
    (warning,) = warnings_of(f"{config} {steps}", head='platform: "ensemble"')
    assert f"'{field}' has no effect" in warning


@pytest.mark.parametrize("field", REFUSED)
def test_a_field_that_would_change_answers_is_refused(warnings_of, field):
    with pytest.raises(Error, match=f"'{field}' is not supported by this model's backend"):
        warnings_of(REFUSED[field])
