"""Registers the backend."""

from despina.plugins import BackendSpec, hookimpl


@hookimpl
def despina_backends() -> list[BackendSpec]:
    return [
        BackendSpec(
            name="sklearn",
            target="despina_sklearn.model:TableModel",
            filenames=("MLmodel", "model.joblib", "model.pkl", "model.pickle", "model.skops"),
            # scikit-learn holds the GIL, and a pipeline may import modules of its own.
            isolate=True,
            settings=("allow-pickle", "allow-other-release"),
            contests="despina_sklearn.files:contests",
            companions="despina_sklearn.files:companions",
        )
    ]
