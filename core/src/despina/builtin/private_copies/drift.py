"""Under `--load-in-place`, notices when a worker that restarts has read other files than its model was loaded from."""

import asyncio
import logging

from despina.base.tasks import Tasks
from despina.repository import ModelSource
from despina.repository.files import Fingerprint, fingerprint

log = logging.getLogger("despina")

_SHOWN = 3


class Drift:
    def __init__(self, source: ModelSource, version: int) -> None:
        self._source = source
        self._version = version
        self.files: Fingerprint | None = None
        """What the model was loaded from. Set once it has loaded, unless those files are private."""
        self.reason = ""
        """For the index. It stands until the model is loaded again."""
        self._checks = Tasks()

    def started(self, instance: str) -> None:
        if self.files is not None:
            self._checks.spawn(self._check(instance, self.files))

    async def _check(self, instance: str, before: Fingerprint) -> None:
        now = await asyncio.to_thread(fingerprint, self._source, self._version)
        if names := sorted({name for name, _, _ in set(before) ^ set(now)}):
            shown = ", ".join(names[:_SHOWN]) + f" and {len(names) - _SHOWN} more" * (len(names) > _SHOWN)
            self.reason = (
                f"instance '{instance}' has restarted from files that changed after the model was loaded ({shown}), "
                "so its answers may differ from those of the other instances, or from before; load the model again"
            )
            log.warning("model '%s': %s", self._source.name, self.reason)

    def stop(self) -> None:
        self._checks.cancel()
