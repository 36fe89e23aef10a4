"""Every flag, Triton's and our own, is acted on, warned about or refused."""

import re
import subprocess

import pytest
from compatibility.flags_and_fields import evidence
from support.traffic import python_model, serve

from benchmarks.baseline import install
from despina.cli import flags as command_line
from despina.cli import main
from despina.server.options import SETTINGS, Options

# What Triton's documentation has, and the build that can be installed lacks.
DOCUMENTED = """
    allow-client-shm allow-gpu-metrics allow-sagemaker allow-vertex-ai cuda-memory-pool-byte-size
    cuda-virtual-address-size enable-peer-access grpc-infer-thread-count grpc-max-response-pool-size
    http-max-input-size min-supported-compute-capability model-load-gpu-limit pinned-memory-pool-byte-size
    sagemaker-port sagemaker-safe-port-range sagemaker-thread-count vertex-ai-default-model vertex-ai-port
    vertex-ai-thread-count
"""
# Each test observes the effect of the flags under it.
ACTED_ON = evidence.table("""
backends/onnxruntime/tests/test_options.py::test_models_share_the_global_thread_pool
    backend-config
backends/python/tests/test_loading.py::test_a_script_in_the_backend_directory_serves_a_model
    backend-directory
core/tests/frontends/direct/test_compression.py::test_a_unary_response_is_compressed
    grpc-infer-response-compression-level
core/tests/frontends/direct/test_compression.py::test_decompression_stops_at_the_size_limit
    grpc-max-input-size
core/tests/frontends/direct/test_time.py::test_connections_retire_near_their_age_but_not_together
    grpc-max-connection-age
core/tests/frontends/direct/test_time.py::test_early_pings_are_strikes
    grpc-http2-max-ping-strikes grpc-http2-min-recv-ping-interval-without-data
core/tests/frontends/direct/test_time.py::test_keepalive_finds_a_dead_client
    grpc-keepalive-time grpc-keepalive-timeout
core/tests/frontends/direct/test_time.py::test_keepalive_without_calls
    grpc-http2-max-pings-without-data grpc-keepalive-permit-without-calls
core/tests/frontends/direct/test_time.py::test_the_grace_limits_the_calls_of_an_old_connection
    grpc-max-connection-age-grace
core/tests/test_inline.py::test_not_when_turned_off_or_when_shapes_vary
    inline-below-us
tests/integration/control/test_explicit.py::test_the_named_config_is_preferred
    model-config-name
tests/integration/control/test_explicit.py::test_uploaded_files_serve_and_leave_nothing_behind
    allow-model-upload
tests/integration/control/test_private_copies.py::test_a_model_that_is_loaded_in_place_says_when_a_worker_restarts_from_other_files
    load-in-place
tests/integration/control/test_on_demand.py::test_a_rollout_outlasts_an_eviction
    load-on-demand model-idle-secs
tests/integration/control/test_on_demand.py::test_the_least_recently_used_makes_room
    model-memory-budget-mb pin-model
tests/integration/control/test_polling.py::test_models_and_versions_come_and_go
    repository-poll-secs
tests/integration/control/test_starting.py::test_a_failed_load_is_retried_as_often_as_asked
    model-load-retry-count
tests/integration/control/test_starting.py::test_explicit_mode_starts_with_the_named_models
    load-model model-control-mode
tests/integration/control/test_starting.py::test_with_namespacing_an_ensemble_uses_its_own_repository
    model-namespacing model-repository
tests/integration/control/test_starting.py::test_without_exit_on_error_the_rest_serve
    exit-on-error strict-readiness
tests/compatibility/flags_and_fields/test_flag_effects.py::test_a_deadline_kills_a_worker_of_any_model
    execution-deadline-ms
tests/compatibility/flags_and_fields/test_flag_effects.py::test_a_port_can_be_shared
    reuse-grpc-port reuse-http-port
tests/compatibility/flags_and_fields/test_flag_effects.py::test_a_reading_of_the_machine_is_reused
    metrics-interval-ms
tests/compatibility/flags_and_fields/test_flag_effects.py::test_auto_complete_can_be_turned_off
    disable-auto-complete-config strict-model-config
tests/compatibility/flags_and_fields/test_flag_effects.py::test_each_level_of_the_log_has_a_flag
    log-error log-info log-verbose log-warning
tests/compatibility/flags_and_fields/test_flag_effects.py::test_each_port_has_its_address_and_its_switch
    allow-grpc allow-http allow-metrics grpc-address host http-address metrics-address
tests/compatibility/flags_and_fields/test_flag_effects.py::test_gpu_metrics_can_be_turned_off
    allow-gpu-metrics
tests/compatibility/flags_and_fields/test_flag_effects.py::test_hosting_chooses_the_process
    hosting
tests/compatibility/flags_and_fields/test_flag_effects.py::test_only_so_many_models_load_at_once
    model-load-thread-count
tests/compatibility/flags_and_fields/test_flag_effects.py::test_the_older_spellings_work
    model-store response-cache-byte-size trace-count
tests/compatibility/flags_and_fields/test_flag_effects.py::test_the_transport_is_the_one_that_was_chosen
    grpc-transport
tests/integration/gpu/test_handover.py::test_what_does_not_fit_the_pool_goes_through_the_host
    cuda-memory-pool-byte-size
tests/integration/observability/test_logs.py::test_a_log_file_is_appended_to_and_follows_rotation
    log-file log-format
tests/integration/observability/test_logs.py::test_matching_headers_reach_the_model
    grpc-header-forward-pattern http-header-forward-pattern
tests/integration/observability/test_logs.py::test_the_access_log_has_one_line_a_request_on_both_protocols
    log-access
tests/integration/observability/test_metrics.py::test_options_take_series_away
    allow-cpu-metrics metrics-config
tests/integration/observability/test_trace_file.py::test_files_are_cut_where_triton_cuts_them
    trace-file trace-level trace-log-frequency trace-rate
tests/integration/observability/test_trace_file.py::test_traces_hold_what_tritons_do
    trace-config
tests/integration/protocol/test_http_bodies.py::test_sizes_are_bounded_before_and_after_decompression
    http-max-input-size
tests/integration/scheduling/test_cache.py::test_only_an_equal_request_is_a_hit
    cache-config
tests/integration/scheduling/test_rate_limiter.py::test_a_demand_above_the_capacity_fails_the_load
    rate-limit-resource
tests/integration/scheduling/test_rate_limiter.py::test_instances_run_together_only_while_their_resources_suffice
    rate-limit
tests/integration/scheduling/test_shared_memory.py::test_tensors_pass_through_regions_at_their_offsets
    allow-client-shm
tests/integration/test_access.py::test_each_group_can_be_restricted_to_its_own_header
    grpc-restricted-protocol http-restricted-api
tests/integration/test_access.py::test_every_route_and_method_needs_its_right
    api-key-file
tests/integration/test_access.py::test_a_flag_opens_the_metrics_and_nothing_else
    allow-anonymous-metrics
tests/integration/test_access.py::test_only_allowed_pages_may_call
    cors-origin
tests/integration/test_access.py::test_on_loopback_a_page_that_rebinds_its_name_reads_nothing
    allowed-host
tests/integration/test_access.py::test_tls
    grpc-root-cert grpc-server-cert grpc-server-key grpc-use-ssl grpc-use-ssl-mutual
    http-root-cert http-server-cert http-server-key http-use-ssl http-use-ssl-mutual
tests/integration/test_command_line.py::test_a_port_in_use_is_one_sentence
    grpc-port http-port metrics-port
tests/integration/test_command_line.py::test_a_triton_launch_line_works_and_prints_one_table
    id
tests/integration/test_command_line.py::test_help_and_unknown_commands
    help
tests/integration/test_device_flag.py::test_a_model_serves_and_its_config_says_cpu
    device
tests/compatibility/test_numpy_1.py::test_the_flag_runs_a_model_on_numpy_1_beside_the_servers_other_packages
    numpy
tests/integration/test_environments.py::test_requirements_are_installed_once_however_the_file_was_saved
    allow-requirements
tests/integration/test_limits.py::test_a_frontend_that_dies_is_replaced_and_none_outlives_the_server
    frontends
tests/integration/test_limits.py::test_bodies_that_are_still_arriving_count_against_the_budget
    max-pending-bytes
tests/integration/test_limits.py::test_during_the_exit_delay_it_is_unready_and_still_serves
    exit-delay-secs
tests/integration/test_limits.py::test_past_the_limit_of_connections_only_probes_are_served
    max-connections
tests/integration/test_limits.py::test_past_the_limit_of_requests_comes_a_503_and_probes_still_answer
    max-pending-requests
tests/integration/test_limits.py::test_slow_and_idle_connections_time_out_but_slow_models_do_not
    idle-timeout-secs read-timeout-secs write-timeout-secs
tests/integration/test_limits.py::test_the_exit_timeout_ends_what_will_not_finish
    exit-timeout-secs
tests/integration/test_workers.py::test_a_crash_loop_ends_as_unavailable_until_the_model_is_loaded_again
    max-worker-restarts
""")
WARNED = """
    buffer-manager-thread-count=1 cache-directory=a cuda-virtual-address-size=0:1
    enable-peer-access=1 grpc-infer-allocation-pool-size=1 grpc-infer-thread-count=1 grpc-max-response-pool-size=1
    host-policy=a,b=c http-thread-count=1 pinned-memory-pool-byte-size=1 repoagent-directory=a sagemaker-thread-count=1
    vertex-ai-thread-count=1
"""
REFUSED = """
    allow-sagemaker=true allow-vertex-ai=true min-supported-compute-capability=6.0 model-load-gpu-limit=0:0.5
    sagemaker-address=a sagemaker-port=1 sagemaker-safe-port-range=1-2 vertex-ai-default-model=a vertex-ai-port=1
"""
# These do nothing without another flag, or without a backend that reads them.
IDLE = {
    "--repository-poll-secs=1": "--repository-poll-secs has no effect without --model-control-mode=poll",
    "--rate-limit-resource=R:1": "--rate-limit-resource has no effect without --rate-limit=execution_count",
    "--grpc-max-connection-age-grace=1": "age-grace has no effect without --grpc-max-connection-age",
    "--backend-config=pyhton,a=1": "names backend 'pyhton', which is not installed; did you mean 'python'?",
    "--backend-config=python,shm-default-byte-size=1": "key 'shm-default-byte-size' has no effect on model 'one'",
    "--backend-config=colour=red": "key 'colour' has no effect on model 'one'",
    "--hosting=two=thread": "--hosting names model 'two', which no repository has",
}


def names(flags):
    return [flag.partition("=")[0] for flag in flags.split()]


def test_each_flag_has_exactly_one_kind_of_evidence():
    usage = subprocess.run([install(), "--help"], capture_output=True, text=True, timeout=300)
    tritons = set(re.findall(r"^ +--([\w-]+)(?: <.*)?$", usage.stdout + usage.stderr, re.MULTILINE))
    assert len(tritons) > 60
    ours = [*SETTINGS, *command_line.IGNORED, *command_line.REFUSED, *command_line._ALIASES]
    everything = tritons | set(DOCUMENTED.split()) | {name.replace("_", "-") for name in ours}
    assert sorted([*ACTED_ON, *names(WARNED), *names(REFUSED)]) == sorted(everything)


@pytest.mark.parametrize("flag", ACTED_ON)
def test_the_evidence_sets_its_flag(flag):
    first, _, rest = flag.partition("-")
    spellings = [rf"--{flag}(?![\w-])", rf"\b{flag.replace('-', '_')}(=|':)", rf"'{flag}'"]
    if first in ("http", "grpc", "metrics", "idle", "read", "write"):
        # A test may loop over the first word, as in f"--{wire}-use-ssl{'-mutual' * mutual}".
        start = rest.replace("-mutual", r"\{.-mutual")
        spellings.append(rf"^(?=.*'{first}')(?=.*(--\{{\w+\}}-{start}\b|'{rest}'))")
    evidence.check(ACTED_ON[flag], "(?s)" + "|".join(spellings))


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    flags = [*(f"--{flag}" for flag in WARNED.split()), *IDLE, "--backend-config=default-max-batch-size=8"]
    with serve("despina", tmp_path_factory.mktemp("idle"), {"one": python_model("")}, *flags) as traffic:
        return [line for line in traffic.server.log.splitlines() if line.startswith("W")]


@pytest.mark.parametrize("words", [*(f"--{flag} has no effect" for flag in names(WARNED)), *IDLE.values()])
def test_a_flag_that_does_nothing_is_warned_about(log, words):
    assert sum(words in line for line in log) == 1


def test_a_setting_for_all_backends_is_no_mistake(log):
    assert not [line for line in log if "default-max-batch-size" in line]


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ({"grpc_use_ssl": True, "grpc_root_cert": "a"}, "--grpc-root-cert has no effect without --grpc-use-ssl-mutual"),
        ({"http_use_ssl": True, "http_root_cert": "a"}, "--http-root-cert has no effect without --http-use-ssl-mutual"),
        ({"grpc_transport": "grpcio", "write_timeout_secs": 1}, "--write-timeout-secs has no effect on gRPC"),
        ({"grpc_use_ssl_mutual": True, "grpc_root_cert": "a", "write_timeout_secs": 1}, None),
        ({"model_control_mode": "poll", "repository_poll_secs": 1, "grpc_transport": "grpcio"}, None),
    ],
)
def test_a_flag_is_idle_only_without_its_partner(values, words):
    assert [warning[: len(words or "")] for warning in Options.of(values).warnings()] == ([words] if words else [])


@pytest.mark.parametrize("flag", REFUSED.split())
def test_any_other_flag_is_refused(flag, capsys):
    assert main(["serve", f"--{flag}"]) == 1
    assert f"--{names(flag)[0]} is not supported: " in capsys.readouterr().err
