"""Under `--load-in-place`, notices when a worker that restarts has read other files than its model was loaded from."""

import asyncio
import functools
import logging
from collections.abc import Mapping, Sequence

from despina.plugins.engine import LoadObserver, ModelVersion
from despina.plugins.repository import Fingerprint, ModelSource, fingerprint
from despina.plugins.tasks import Tasks

log = logging.getLogger("despina")

_SHOWN = 3


class InPlaceLoad(LoadObserver):
    """Takes each version's fingerprint as it loads, and compares it whenever one of its instances starts again."""

    def __init__(self) -> None:
        self._files: dict[int, Fingerprint] = {}
        self._checks = Tasks()

    async def prepare_files(self, source: ModelSource, versions: Sequence[int]) -> ModelSource:
        for version in versions:
            self._files[version] = await asyncio.to_thread(fingerprint, source, version)
        return source

    async def after_build(self, built: Mapping[int, ModelVersion]) -> None:
        for model in built.values():
            model.instance_listeners.append(functools.partial(self._instance_started, model))

    def _instance_started(self, model: ModelVersion, instance: str) -> None:
        self._checks.spawn(self._compare(model, instance))

    async def _compare(self, model: ModelVersion, instance: str) -> None:
        now = await asyncio.to_thread(fingerprint, model.source, int(model.version))
        if names := sorted({name for name, _, _ in set(self._files[int(model.version)]) ^ set(now)}):
            shown = ", ".join(names[:_SHOWN])
            if len(names) > _SHOWN:
                shown += f" and {len(names) - _SHOWN} more"
            model.notice = (
                f"instance '{instance}' has restarted from files that changed after the model was loaded ({shown}), "
                "so its answers may differ from those of the other instances, or from before; load the model again"
            )
            log.warning("model '%s': %s", model.name, model.notice)
