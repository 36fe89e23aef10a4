import pytest

from despina import Error
from despina.cli.flags import parse
from despina.server.options import Options

# tritonserver's flags, each with a value that it takes. tests/compatibility/flags_and_fields has the other flags.
ACTED_ON = """
    model-repository=a model-store=a model-control-mode=poll repository-poll-secs=5 model-config-name=a
    model-namespacing=true model-load-retry-count=1 disable-auto-complete-config strict-model-config=true id=a
    exit-on-error=false strict-readiness=false exit-timeout-secs=5 allow-http=false http-address=a http-port=1
    reuse-http-port=1 http-header-forward-pattern=a http-max-input-size=9 allow-grpc=false grpc-address=a grpc-port=1
    reuse-grpc-port=1 grpc-header-forward-pattern=a grpc-infer-response-compression-level=high grpc-keepalive-time=1
    grpc-keepalive-timeout=1 grpc-keepalive-permit-without-calls=1 grpc-http2-max-pings-without-data=1
    grpc-http2-min-recv-ping-interval-without-data=1 grpc-http2-max-ping-strikes=1 grpc-max-connection-age=1
    grpc-max-connection-age-grace=1 grpc-use-ssl=1 grpc-use-ssl-mutual=1 grpc-server-cert=a grpc-server-key=a
    grpc-root-cert=a http-restricted-api=health:a=b grpc-restricted-protocol=health:a=b allow-client-shm=true
    allow-metrics=false allow-cpu-metrics=false allow-gpu-metrics=false metrics-address=a metrics-port=1
    metrics-interval-ms=100 metrics-config=summary_latencies=true log-verbose=1 log-info=0 log-warning=0 log-error=0
    log-format=ISO8601 log-file=a trace-config=rate=5 trace-file=a trace-level=OFF trace-rate=5 trace-count=5
    trace-log-frequency=5 cache-config=local,size=9 response-cache-byte-size=9 backend-config=a=b backend-directory=a
    model-load-thread-count=1 rate-limit=execution_count rate-limit-resource=a:1
"""


@pytest.mark.parametrize("flag", ACTED_ON.split())
def test_a_flag_changes_the_options_in_either_spelling(flag):
    joined, spaced = parse([f"--{flag}"]), parse(f"--{flag}".split("=", 1))
    assert joined[:3] == spaced[:3] and not joined.warnings
    assert vars(Options(joined.values, joined.plugins)) != vars(Options({}, joined.plugins))


def test_paths_abbreviations_and_repeats():
    line = parse(["one", "--model-repo=a", "--model-store", "b", "--log-access", "two", "--", "--three"])
    assert (line.paths, line.values) == (
        ["one", "two", "--three"],
        {"model_repository": ["a", "b"], "log_access": True},
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--http-prot=1", "did you mean '--http-port'"),
        ("--http-port", "needs a value"),
        ("--http-port=web", "takes a whole number"),
        ("--http-port=70000", "at most 65535"),
        ("--exit-timeout-secs=nan", "must be at least"),
        ("--allow-http=maybe", "takes true or false"),
        ("--grpc-keepalive=1", "could be"),
        ("--grpc-transport=h3", "takes direct or grpcio"),
        ("--http-header-forward-pattern=(", "not a regular expression"),
    ],
)
def test_a_mistake_names_its_flag(arguments, words):
    with pytest.raises(Error, match=words):
        line = parse([arguments])
        Options(line.values, line.plugins)
