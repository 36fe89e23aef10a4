"""A `despina.Server` with the control calls of Triton's in-process interfaces. Failures are `despina.Error`."""

import logging
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import despina
from despina.plugins.errors import Code, Error, InvalidArgument, NotFound, Unavailable, Unsupported, quote
from despina.plugins.gateway import ControlCall, LoadModel, ServerMetadata
from despina.plugins.metrics import MetricsPage
from despina_embed.enums import ModelBatchFlag, ModelControlMode, ModelTxnPropertyFlag
from despina_embed.options import Options, server_settings, without_effect

log = logging.getLogger("despina")

R = TypeVar("R")

_FILE = "file:"


def version_text(version: int) -> str:
    """Triton's -1, which lets the server choose, is Despina's empty version."""
    return "" if version == -1 else str(version)


class EmbeddedServer(despina.Server):
    """What the Python module and the C API both stand on."""

    def __init__(self, options: Options, *, plugins: Iterable[object] = (), **settings: Any) -> None:
        """`settings` are further options of `despina.Server`."""
        if not options.model_repository:
            raise InvalidArgument("--model-repository must be specified: the options name no model repository")
        super().__init__(plugins=plugins, **server_settings(options), **settings)
        self.has_metrics = options.metrics
        self._mode = options.model_control_mode
        self._ignored = without_effect(options)
        if options.startup_models and self._mode is not ModelControlMode.EXPLICIT:
            self._ignored.append("startup_models, outside EXPLICIT mode,")

    def launch(self) -> None:
        """`start`, with Triton's codes for its failures."""
        try:
            self.start()
        except NotFound as error:
            raise Error(error.message, Code.INTERNAL) from None
        for name in self._ignored:
            log.warning("the option %s has no effect on Despina, and is ignored", name)

    def _ask(self, call: ControlCall[R]) -> R:
        gateway = self.gateway
        gateway.check_may_block()
        return gateway.call(call).result()

    def server_metadata(self) -> dict[str, Any]:
        return self._ask(ServerMetadata())

    def metrics_page(self) -> str:
        self.check_metrics()
        return self._ask(MetricsPage()).decode()

    def check_metrics(self) -> None:
        if not self.has_metrics:
            raise Unsupported("metrics not supported: the server's options have turned them off")

    def model_ready(self, model: str, version: int) -> bool:
        # With no name, `ready` would answer for the whole server.
        return bool(model) and version >= -1 and self.ready(model, version_text(version))

    def model_config(self, model: str, version: int, config_version: int) -> dict[str, Any]:
        if config_version != 1:
            raise InvalidArgument(
                f"model configuration version {config_version} not supported, supported versions are: 1"
            )
        return self.config(model, version_text(version))

    def model_statistics(self, model: str, version: int) -> dict[str, Any]:
        return {"model_stats": self.statistics(model, version_text(version))}

    def batch_properties(self, model: str, version: int) -> ModelBatchFlag:
        batched = self.describe(model, version_text(version))["config"]["max_batch_size"] > 0
        return ModelBatchFlag.FIRST_DIM if batched else ModelBatchFlag.UNKNOWN

    def transaction_properties(self, model: str, version: int) -> ModelTxnPropertyFlag:
        decoupled = self.describe(model, version_text(version))["config"]["model_transaction_policy"]["decoupled"]
        return ModelTxnPropertyFlag.DECOUPLED if decoupled else ModelTxnPropertyFlag.ONE_TO_ONE

    def load_with_parameters(self, model: str, parameters: Mapping[str, object]) -> None:
        config, files = "", {}
        for key, value in parameters.items():
            if key == "config" and isinstance(value, str):
                config = value
            elif isinstance(key, str) and key.startswith(_FILE) and isinstance(value, bytes):
                files[key.removeprefix(_FILE)] = value
            else:
                raise InvalidArgument(
                    f"unrecognized load parameter {quote(key)}, or one of the wrong type: "
                    f"there are 'config', a string of JSON, and '{_FILE}<version>/<name>', a file's bytes"
                )
        try:
            # The program may send files. Clients of the ports that it opens may not.
            self._ask(LoadModel(model, config, files, trusted=True))
        except InvalidArgument as error:
            if "failed to poll from model repository" in error.message:
                raise Error(error.message, Code.INTERNAL) from None  # Triton's code for a model that is not there.
            raise

    def poll_once(self) -> None:
        if self._mode is not ModelControlMode.POLL:
            raise Unavailable("polling is disabled: the model control mode is not POLL")
        self.poll()
