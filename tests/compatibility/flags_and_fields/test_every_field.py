"""Every field of a model's config, down to the leaves, is acted on, warned about or refused."""

import pytest
from compatibility.flags_and_fields import evidence
from support.python_models import TENSORS, source

from despina import Error, Server
from despina.plugins.discovery import discover
from despina.schema import message_class
from despina.testing import write_model

_SHORT = {
    "GRAPHS": "optimization.cuda.graph_spec",
    "CONTROL": "sequence_batching.control_input",
    "STATE": "sequence_batching.state",
    "INITIAL": "sequence_batching.state.initial_state",
    "DEFAULT": "dynamic_batching.default_queue_policy",
    "LEVEL": "dynamic_batching.priority_queue_policy",
    "STEP": "ensemble_scheduling.step",
}


def _table(text):
    for short, path in _SHORT.items():
        text = text.replace(f" {short}.", f" {path}.")
    return evidence.table(text)


# Each test observes the effect of the fields under it.
ACTED_ON = _table("""
backends/fil/tests/test_loading.py::test_a_file_is_known_by_its_content
    default_model_filename
backends/onnxruntime/tests/test_serving.py::test_a_classifier_answers_a_top_three_request_as_in_tritons_quickstart
    input.reshape.shape output.label_filename output.reshape.shape
core/tests/repository/test_resolution.py::test_a_compute_capability_has_its_own_file
    cc_model_filenames
core/tests/repository/test_resolution.py::test_the_backend_and_its_file
    backend platform
core/tests/scheduling/test_dynamic.py::test_the_batcher_follows_its_rules_and_ends_each_request_once
    DEFAULT.allow_timeout_override DEFAULT.default_timeout_microseconds DEFAULT.max_queue_size DEFAULT.timeout_action
    LEVEL.allow_timeout_override LEVEL.default_timeout_microseconds LEVEL.max_queue_size LEVEL.timeout_action
core/tests/scheduling/test_sequence.py::test_direct_waits_for_utilization_until_the_delay_is_over
    sequence_batching.direct.max_queue_delay_microseconds sequence_batching.direct.minimum_slot_utilization
tests/integration/control/test_explicit.py::test_checksums
    model_repository_agents.agents.name model_repository_agents.agents.parameters
tests/integration/control/test_explicit.py::test_version_policies
    version_policy.all version_policy.latest.num_versions version_policy.specific.versions
tests/integration/control/test_starting.py::test_with_namespacing_an_ensemble_uses_its_own_repository
    STEP.model_namespace
tests/compatibility/flags_and_fields/test_field_effects.py::test_a_name_must_be_the_folders
    name
tests/compatibility/flags_and_fields/test_field_effects.py::test_a_resource_is_counted_per_device_or_for_all
    instance_group.rate_limiter.resources.global
tests/compatibility/flags_and_fields/test_field_effects.py::test_a_step_runs_the_version_that_it_names
    STEP.input_map STEP.model_name STEP.model_version STEP.output_map
tests/compatibility/flags_and_fields/test_field_effects.py::test_a_failed_warm_up_is_named
    model_warmup.name
tests/compatibility/flags_and_fields/test_field_effects.py::test_instances_are_named_counted_and_placed_and_passive_ones_rest
    instance_group.count instance_group.kind instance_group.name instance_group.passive
tests/compatibility/flags_and_fields/test_field_effects.py::test_labels_for_clients_are_served_with_the_config
    input.format INITIAL.name
tests/compatibility/flags_and_fields/test_field_effects.py::test_oldest_can_keep_the_order_across_instances
    sequence_batching.oldest.preserve_ordering
tests/compatibility/flags_and_fields/test_field_effects.py::test_oldest_waits_for_its_preferred_size_and_has_only_so_many_candidates
    sequence_batching.oldest.max_candidate_sequences sequence_batching.oldest.max_queue_delay_microseconds
    sequence_batching.oldest.preferred_batch_size
tests/compatibility/flags_and_fields/test_field_effects.py::test_parameters_reach_the_model
    parameters.string_value
tests/compatibility/flags_and_fields/test_field_effects.py::test_tensors_are_declared_and_held_to_it
    input.data_type input.dims input.name input.optional max_batch_size output.data_type output.dims output.name
tests/compatibility/flags_and_fields/test_field_effects.py::test_warm_up_runs_its_samples_before_the_model_serves
    model_warmup.batch_size model_warmup.count model_warmup.inputs.data_type model_warmup.inputs.dims
    model_warmup.inputs.input_data_file model_warmup.inputs.random_data model_warmup.inputs.zero_data
tests/integration/gpu/test_serving.py::test_instances_go_to_the_gpus_that_they_name
    instance_group.gpus
tests/integration/observability/test_metrics.py::test_names_and_tags_stay_text
    metric_tags
tests/integration/observability/test_metrics.py::test_only_the_first_response_of_a_stream_is_timed_in_the_configs_buckets
    model_metrics.metric_control.histogram_options.buckets model_metrics.metric_control.metric_identifier.family
tests/integration/scheduling/test_batcher.py::test_a_lone_request_waits_out_the_delay
    dynamic_batching.max_queue_delay_microseconds
tests/integration/scheduling/test_batcher.py::test_a_preferred_size_in_rows_goes_without_waiting_for_the_delay
    dynamic_batching.preferred_batch_size
tests/integration/scheduling/test_batcher.py::test_preserve_ordering_runs_in_parallel_and_answers_in_order
    dynamic_batching.preserve_ordering
tests/integration/scheduling/test_batcher.py::test_priorities_are_strict_and_unknown_ones_are_the_default
    dynamic_batching.default_priority_level dynamic_batching.priority_levels
tests/integration/scheduling/test_batcher.py::test_ragged_requests_share_a_batch
    input.allow_ragged_batch
tests/integration/scheduling/test_cache.py::test_only_an_equal_request_is_a_hit
    response_cache.enable
tests/integration/scheduling/test_joining.py::test_batched_answers_equal_unbatched_ones
    batch_output.kind batch_output.source_input batch_output.target_name
tests/integration/scheduling/test_joining.py::test_each_kind_of_batch_input
    batch_input.data_type batch_input.kind batch_input.source_input batch_input.target_name
tests/integration/scheduling/test_rate_limiter.py::test_a_critical_model_goes_first
    instance_group.rate_limiter.priority
tests/integration/scheduling/test_rate_limiter.py::test_instances_run_together_only_while_their_resources_suffice
    instance_group.rate_limiter.resources.count instance_group.rate_limiter.resources.name
tests/integration/scheduling/test_sequences.py::test_an_id_must_have_the_type_of_its_control
    CONTROL.control.data_type
tests/integration/scheduling/test_sequences.py::test_an_idle_sequence_expires_and_frees_its_slot
    sequence_batching.max_sequence_idle_microseconds
tests/integration/scheduling/test_sequences.py::test_iterative_requests_are_batched_again_until_each_is_done
    model_transaction_policy.decoupled sequence_batching.iterative_sequence
tests/integration/scheduling/test_sequences.py::test_the_model_is_given_all_four_controls
    CONTROL.control.bool_false_true CONTROL.control.fp32_false_true CONTROL.control.int32_false_true
    CONTROL.control.kind CONTROL.name
tests/integration/scheduling/test_state.py::test_interleaved_sequences_each_see_only_their_own_past
    STATE.data_type STATE.dims STATE.input_name STATE.output_name
    INITIAL.data_file INITIAL.data_type INITIAL.dims INITIAL.zero_data
tests/integration/test_ensembles.py::test_the_limit_on_requests_in_flight_holds_over_all_requests
    ensemble_scheduling.max_inflight_requests
""")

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
CLAIMED = _table("""
backends/onnxruntime/tests/test_operators.py::test_the_library_may_be_in_either_folder_or_have_a_full_path
    onnxruntime:model_operations
backends/onnxruntime/tests/test_options.py::test_gpu_providers_get_their_options
    onnxruntime:optimization.execution_accelerators
backends/onnxruntime/tests/test_options.py::test_graph_levels
    onnxruntime:optimization.graph
backends/pytorch/tests/test_operators.py::test_two_models_each_bring_a_copy_of_the_library
    pytorch:model_operations
backends/pytorch/tests/test_source.py::test_the_first_class_loads_the_state_dict
    pytorch:runtime
backends/tensorrt/tests/test_building.py::test_options_reach_the_builder
    tensorrt:optimization.execution_accelerators
backends/tensorrt/tests/test_graphs.py::test_graph_specs_and_their_lower_bound
    tensorrt:optimization.cuda
backends/tensorrt/tests/test_loading.py::test_a_config_that_contradicts_the_engine
    tensorrt:input.is_shape_tensor
backends/tensorrt/tests/test_loading.py::test_a_dla_core_is_chosen_before_loading
    tensorrt:instance_group.secondary_devices
backends/tensorrt/tests/test_running.py::test_priority_and_busy_waiting
    tensorrt:optimization.priority
backends/tensorrt/tests/test_running.py::test_the_profile_tuned_closest_is_chosen
    tensorrt:instance_group.profile
tests/compatibility/flags_and_fields/test_field_effects.py::test_pytorch_says_what_needs_a_gpu
    pytorch:optimization.input_pinned_memory pytorch:optimization.output_pinned_memory pytorch:optimization.priority
tests/compatibility/flags_and_fields/test_field_effects.py::test_tensorrt_holds_an_output_to_what_the_engine_says
    tensorrt:output.is_shape_tensor
""")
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


def test_each_field_has_exactly_one_kind_of_evidence():
    """core/tests/schema holds the descriptor to tritonclient's."""
    fields = list(leaves(message_class("ModelConfig").DESCRIPTOR))
    warned = [field for field in fields for block in WARNED if f"{field}.".startswith(f"{block}.")]
    assert sorted([*ACTED_ON, *warned, *REFUSED]) == sorted(fields)


def test_each_claim_of_a_backend_has_evidence():
    ours = [spec for spec in discover().specs if (evidence.ROOT / "backends" / spec.name).exists()]
    assert sorted(CLAIMED) == sorted(f"{spec.name}:{field}" for spec in ours for field in spec.fields)


@pytest.mark.parametrize(("field", "test"), [*ACTED_ON.items(), *CLAIMED.items()])
def test_the_evidence_sets_its_field(field, test):
    # The scheduler's own tests are given its block alone.
    names = field.rpartition(":")[2].split(".")[test.startswith("core/tests/scheduling") :]
    evidence.check(test, *(rf"\b{name}\b" for name in names))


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
