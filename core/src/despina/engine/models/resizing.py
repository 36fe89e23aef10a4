"""Changes a loaded model's instances in place. Those that the new groups still call for are not touched."""

import asyncio
import json
import logging

from despina.base.errors import Error
from despina.config import ConfigFile
from despina.engine.execution.backend_model import BackendModel
from despina.engine.execution.instance import Instance
from despina.engine.models.loader import VersionLoader, start_all
from despina.engine.models.placement import Config, places_of

log = logging.getLogger("despina")


class Resize:
    """New instances that are warm, but get no request until `commit`."""

    def __init__(self, loader: VersionLoader, model: BackendModel, config: Config) -> None:
        self._loader = loader
        self._model = model
        self._config = config
        self._added: list[Instance] = []
        self._spare = model.instance_set.staying()

    @classmethod
    async def prepare(cls, loader: VersionLoader, file: ConfigFile) -> "Resize | None":
        """None if the model has to be loaded anew. A failure changes nothing."""
        resize = None
        try:
            if not isinstance(loader.model, BackendModel) or (config := loader.regrouped(file)) is None:
                return None
            resize = cls(loader, loader.model, config)
            await resize._start()
        except BaseException:
            if resize is not None:
                await resize.abandon()
            raise
        return resize

    async def _start(self) -> None:
        for place in places_of(self._config):
            wanted = _kind(place.group, place.device)
            same = next((each for each in self._spare if _kind(each.spec.group, each.spec.device) == wanted), None)
            if same is not None:
                self._spare.remove(same)
            else:
                self._added.append(instance := self._loader.new_instance(place.name))
                await self._loader.assign(instance, self._model, self._config, place)
        await start_all(self._added)

    async def abandon(self) -> None:
        if self._model.limiter is not None:
            self._model.limiter.remove(self._added)
        await asyncio.gather(*(each.stop(Error("the load failed"), 5) for each in self._added))

    def commit(self) -> None:
        model = self._model
        model.config["instance_group"] = self._config["instance_group"]
        for instance in self._added:
            model.add_instance(instance)
        for instance in self._spare:
            model.remove_instance(instance)
        added, removed = len(self._added), len(self._spare)
        log.info("resized '%s' version %s: %d instances added, %d removed", model.name, model.version, added, removed)


def _kind(group: Config, device: int) -> str:
    """Equal for instances that can stand in for each other."""
    return json.dumps([device, {**group, "name": "", "count": 0, "gpus": []}], sort_keys=True)
