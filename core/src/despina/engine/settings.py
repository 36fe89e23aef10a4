"""The flags that concern the engine."""

from dataclasses import dataclass

from despina.base.errors import InvalidArgument, quote
from despina.base.settings import by_model, scoped_pairs, setting
from despina.discovery.specs import HOSTINGS


@dataclass(frozen=True)
class RepositorySettings:
    """Model repository"""

    model_repository: tuple[str, ...] = setting((), "a folder of models, or an s3://, gs:// or as:// URL", value="DIR")
    model_control_mode: str = setting(
        "none",
        "none loads everything once; explicit loads when told to; poll follows the repository",
        choices=("none", "explicit", "poll"),
    )
    load_model: tuple[str, ...] = setting((), "in explicit mode, a model to load at start, or *", value="NAME")
    repository_poll_secs: float = setting(
        15.0,
        "in poll mode, the time between looks; 0 means never",
        needs=(lambda repository: repository.model_control_mode == "poll", "--model-control-mode=poll"),
    )
    model_namespacing: bool = setting(False, "let repositories hold models of the same name, for their own ensembles")
    model_config_name: str = setting("", "prefer configs/NAME.pbtxt to config.pbtxt", value="NAME")
    model_load_retry_count: int = setting(0, "how often to retry a failed load")
    model_load_thread_count: int = setting(4, "how many models load at once", least=1)
    disable_auto_complete_config: bool = setting(False, "do not complete configs from model files")
    allow_model_upload: bool = setting(False, "let a load request carry model files, which can run any code")
    exit_on_error: bool = setting(True, "exit if a model fails to load at start")
    strict_readiness: bool = setting(True, "the server is ready only while every model is")

    def __post_init__(self) -> None:
        if self.load_model and self.model_control_mode != "explicit":
            raise InvalidArgument("--load-model needs --model-control-mode=explicit")
        if "*" in self.load_model and len(self.load_model) > 1:
            raise InvalidArgument("--load-model=* loads every model, so it cannot be combined with names")


@dataclass(frozen=True)
class HostingSettings:
    """Backends and workers"""

    backend_config: tuple[str, ...] = setting((), "a backend's setting", value="[BACKEND,]KEY=VALUE")
    backend_directory: str = setting("/opt/tritonserver/backends", "where script backends are", value="DIR")
    device: str = setting(
        "auto", "auto follows each config's instance_group; cpu runs every instance on the CPU", choices=("auto", "cpu")
    )
    hosting: tuple[str, ...] = setting(
        (),
        "run instances in the server, in a worker that they share, or each in its own: all of them, or one model's",
        value="[MODEL=]thread|shared|process",
    )
    execution_deadline_ms: int = setting(0, "kill a worker process whose batch takes longer; 0 means never")
    max_worker_restarts: int = setting(5, "restarts in a row, with no batch finished, before a model is unavailable")
    inline_below_us: int = setting(200, "run a model on the event loop while its batches take less; 0 is never")
    hang_timeout_secs: float = setting(
        10.0, "the least time after which a batch far slower than the model's others is stuck; 0 means never"
    )
    max_shared_workers: int = setting(
        0, "workers for one backend or one GPU, beyond which models share them; 0 goes by the machine's memory"
    )

    def __post_init__(self) -> None:
        self.for_backend("")
        for item in self.hosting:
            if item.rpartition("=")[2] not in HOSTINGS:
                raise InvalidArgument(f"--hosting is {quote(item)} but takes [MODEL=]thread, shared or process")

    def for_backend(self, name: str) -> dict[str, str]:
        scopes = scoped_pairs("--backend-config", self.backend_config, "[BACKEND,]KEY=VALUE")
        return scopes.get("", {}) | scopes.get(name, {})

    def hosting_of(self, model: str) -> str:
        """The choice for one model or, with an empty name, for all."""
        return by_model(self.hosting).get(model, "")
