"""Registers the backend."""

from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name="function",
            target="despina_function.backend:FunctionModel",
            filenames=("model.py", "app.py"),
            finder="despina_function.finder:find_models",
            isolate=True,
            settings=(),
        )
    ]
