"""The flags of the SageMaker port."""

import re
from dataclasses import dataclass

from despina.plugins.errors import InvalidArgument, quote
from despina.plugins.settings import Options, setting

PREFIX = "SAGEMAKER_TRITON_"
"""How the names of the variables of Triton's image begin."""

SERVER_VARIABLES = {
    "DEFAULT_MODEL_NAME": "sagemaker_default_model",
    "INFERENCE_TYPE": "sagemaker_inference_type",
    "PING_MODE": "sagemaker_ping_mode",
}
"""Those that any server with the port reads, each with the flag that it is the default of."""

_ON = (lambda settings: settings.allow_sagemaker, "--allow-sagemaker=true")


@dataclass(frozen=True)
class SageMakerSettings:
    """SageMaker"""

    allow_sagemaker: bool = setting(False, "listen for SageMaker's requests")
    sagemaker_address: str = setting("", "its address, in place of --host", value="ADDRESS", needs=_ON)
    sagemaker_port: int = setting(8080, "its port; 0 picks a free one", most=65535, needs=_ON)
    sagemaker_safe_port_range: str = setting("", "where all other ports must lie", value="LOW-HIGH")
    sagemaker_default_model: str = setting(
        "", "the model of /invocations; not needed if there is only one", value="NAME", needs=_ON
    )
    sagemaker_inference_type: str = setting(
        "infer", "the route that /invocations stands for", choices=("infer", "generate", "generate_stream"), needs=_ON
    )
    sagemaker_ping_mode: str = setting("ready", "the probe that /ping stands for", choices=("ready", "live"), needs=_ON)
    sagemaker_models_root: str = setting(
        "/opt/ml/models", "the only folder from which POST /models may load", value="DIR", needs=_ON
    )


def check_safe_ports(options: Options) -> None:
    """In an inference pipeline, the containers share their ports, and SageMaker gives each a range of its own."""
    text = options[SageMakerSettings].sagemaker_safe_port_range
    if not text:
        return
    bounds = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if bounds is None or int(bounds[1]) > int(bounds[2]):
        raise InvalidArgument(f"--sagemaker-safe-port-range is {quote(text)} but takes LOW-HIGH, such as 9000-9099")
    for name in ("http", "grpc", "metrics"):
        port = options.get(f"{name}_port", 0)
        if options.get(f"allow_{name}", False) and not int(bounds[1]) <= port <= int(bounds[2]):
            raise InvalidArgument(f"--{name}-port is {port}, which is outside --sagemaker-safe-port-range={text}")
