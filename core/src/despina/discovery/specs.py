"""How a plugin marks its hooks, and describes the backends, commands and routes that it provides."""

from dataclasses import KW_ONLY, dataclass

import pluggy

API = 1
"""The version of `despina.backend` that this core provides."""

HOSTINGS = ("thread", "shared", "process")
"""Where an instance can run: in the server, as a thread of a worker, or in a worker of its own."""

hookspec = pluggy.HookspecMarker("despina")
hookimpl = pluggy.HookimplMarker("despina")


@dataclass(frozen=True)
class BackendSpec:
    """A backend, as a plugin describes it in `despina_backends`."""

    name: str
    """The config's `backend`."""
    target: str
    """The model class, as `module:Class`. It is imported only where a model runs."""
    _: KW_ONLY
    platforms: tuple[str, ...] = ()
    """The config's `platform` values that mean this backend. The first is its default."""
    filenames: tuple[str, ...] = ()
    """The model files that it recognises in a version folder, in order of preference."""
    isolate: bool = False
    """Whether each instance gets a worker process unless the operator says otherwise."""
    hosting: str = ""
    """A `module:function` from a model's file and config to `thread`, `shared` or `process`. Without one, `shared`.

    `thread` promises that no request can crash or stall the process, and that the load will not. The function runs in
    the server's process, so it must not import the runtime, and must read little.
    """
    api: int = 1
    """The version of `despina.backend` that it was written for."""
    cpu_instances: int = 1
    """How many instances a CPU group has when the config gives no count."""
    modules: tuple[str, ...] = ()
    """Top-level modules, besides the target's package, that a worker in another environment must be shown."""
    fields: tuple[str, ...] = ()
    """Backend-specific config fields that it acts on, such as `optimization.graph`. The others get a warning."""
    script: str = ""
    """If set, an unknown `backend: "x"` means this backend with `<backend-directory>/x/<script>`."""
    settings: tuple[str, ...] | None = None
    """The `--backend-config` keys that it reads. The others get a warning. With None, it must report them itself."""
    contests: str = ""
    """If set, it gives way to any other backend that recognises a file, unless this `module:function` returns true.

    The function gets the file that this backend would load, and the other's. It must not run what they hold.
    """
    companions: str = ""
    """A `module:function` from a model file to what `despina add` copies with it, by path in the version folder."""
    finder: str = ""
    """For a backend that knows its files by their content: a function from a path to `FileContents`, or to None if the
    file is another backend's, as `module:function`. It runs in the server's process, and may raise `despina.Error`."""


@dataclass(frozen=True)
class FileContents:
    """What a backend's `finder` sees in a model file. Paths are relative to that file's folder."""

    models: tuple[str, ...]
    """Their names. A file that is named on the command line is served as each of them."""
    _: KW_ONLY
    modules: tuple[str, ...] = ()
    """The files that are part of its code. A change to one is a change to the models."""
    data: tuple[str, ...] = ()
    """Other files that it reads, which `despina add` takes along too."""


@dataclass(frozen=True)
class CommandSpec:
    """A subcommand, as a plugin describes it in `despina_commands`."""

    name: str
    """The word after `despina`."""
    target: str
    """A function from the remaining arguments to an exit status, as `module:function`. It may raise `despina.Error`."""
    help: str = ""


@dataclass(frozen=True)
class RoutesSpec:
    """A FastAPI router, as a plugin describes it in `despina_routes`."""

    prefix: str
    """The path that all of its routes start with, such as `/v1`."""
    target: str
    """A function from a `despina.Client` to a FastAPI router, as `module:function`. Its paths omit the prefix."""
    _: KW_ONLY
    group: str = "model-repository"
    """Who may call it: `inference`, `metadata` or another restricted-API group, or `public` for anyone."""
    errors: str = ""
    """A function from a status and a message to a JSON body, for the errors that the server itself answers."""
