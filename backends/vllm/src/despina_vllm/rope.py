"""Carries `rope_scaling` and `rope_theta` over to `rope_parameters`, in which transformers 5 keeps both.

Passed on as they are, the first would wipe out the model's own `rope_theta`, and the second would be ignored.
"""

from typing import Any

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.transformers_utils.config import get_config

from despina.backend import InvalidArgument

_NOT_SCALING = ("rope_theta", "partial_rotary_factor")


def merge_overrides(arguments: AsyncEngineArgs) -> None:
    if (
        not isinstance(arguments.hf_overrides, dict)
        or not {"rope_scaling", "rope_theta"} & arguments.hf_overrides.keys()
    ):
        return
    overrides = dict(arguments.hf_overrides)
    scaling, theta = overrides.pop("rope_scaling", None), overrides.pop("rope_theta", None)
    if not isinstance(scaling, dict | None):
        raise ValueError("'rope_scaling' must be an object")
    config = get_config(
        arguments.hf_config_path or arguments.model,
        arguments.trust_remote_code,
        arguments.revision,
        arguments.code_revision,
        arguments.config_format,
        token=arguments.hf_token,
    )
    parameters: dict[str, Any] = overrides.get("rope_parameters") or getattr(config, "rope_parameters", None) or {}
    if "rope_theta" not in parameters:
        raise InvalidArgument(
            "'rope_scaling' and 'rope_theta' need a model with one set of rotary parameters, and this one has none or "
            "several; give them in full as 'rope_parameters' in 'hf_overrides', laid out as in the model's own config"
        )
    if scaling is not None:
        parameters = {key: parameters[key] for key in _NOT_SCALING if key in parameters} | scaling
    if theta is not None:
        parameters = parameters | {"rope_theta": theta}
    arguments.hf_overrides = overrides | {"rope_parameters": parameters}
