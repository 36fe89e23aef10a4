from despina.plugins import BackendSpec, hookimpl
from despina_fil import FILENAMES


@hookimpl
def despina_backends() -> list[BackendSpec]:
    filenames = tuple(name for names in FILENAMES.values() for name in names)
    target, hosting = "despina_fil.model:ForestModel", "despina_fil.safety:hosting"
    return [BackendSpec("fil", target, filenames=filenames, hosting=hosting, settings=("allow-pickle",))]
