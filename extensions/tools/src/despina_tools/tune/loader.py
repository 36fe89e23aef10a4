"""Puts one setting after another on the private server."""

import dataclasses
import time
from collections.abc import Sequence

from despina.plugins.errors import Error
from despina_tools.client.over_http import HttpRemote
from despina_tools.compare.differences import config_differences
from despina_tools.load.workload import Workload
from despina_tools.tune.agreement import Agreement
from despina_tools.tune.editing import parse
from despina_tools.tune.space import CURRENT, Point, edited
from despina_tools.tune.variants import Variant


class Loader:
    """It starts with the current config loaded, which took `seconds`. `workload` is for whatever is loaded now."""

    def __init__(
        self, remote: HttpRemote, workload: Workload, variants: Sequence[Variant], agreement: Agreement, seconds: float
    ) -> None:
        self.variants = {variant.label: variant for variant in variants}
        self.workload = workload
        self.loaded: Point | None = CURRENT
        self._remote = remote
        self._agreement = agreement
        self._seconds = {"": seconds}

    def seconds(self, point: Point) -> float:
        """How long a load may take. It cannot be cut short, so the longest so far is assumed."""
        return self._seconds.get(point.variant, self._seconds[""])

    def text(self, point: Point) -> str:
        """What is measured is the very text that would be saved."""
        variant = self.variants[point.variant]
        return edited(variant.text, variant.config, point)

    def load(self, point: Point) -> None:
        """A variant's first load must be of its own config. It fails unless the variant can stand in for the model."""
        if point == self.loaded:
            return
        variant, model = self.variants[point.variant], self.workload.model
        config, self.loaded, start = parse(self.text(point)), None, time.monotonic()
        if variant.files:
            config["name"] = ""
            config.pop("version_policy", None)
        if variant.name != model.name:
            self._remote.unload(model.name)
            self.workload = dataclasses.replace(self.workload, model=dataclasses.replace(model, name=variant.name))
        self._remote.load(variant.name, config)
        self._seconds[point.variant] = max(self._seconds.get(point.variant, 0), time.monotonic() - start)
        if not variant.config:
            self._admit(variant)
        self.loaded = point

    def _admit(self, variant: Variant) -> None:
        config = self._remote.config(variant.name)
        for change in config_differences(self.variants[""].config, config):
            if change.breaking:
                raise Error(f"clients could break, since {change.field} would be {change.b} and not {change.a}")
        variant.agreement = self._agreement.check(self._remote, self.workload.model)
        variant.config = config
