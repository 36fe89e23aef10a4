"""`--model-load-gpu-limit`: refuses a load that leaves too little of a GPU's memory free."""

import asyncio
from collections.abc import Mapping

from despina.builtin.cuda.nvml import memory_in_use
from despina.plugins.engine import Gpu, LoadObserver, ModelVersion
from despina.plugins.errors import Unavailable


class LoadLimit(LoadObserver):
    """Watches one load. Only a built model shows how much it takes, so the check comes last."""

    def __init__(self, limits: Mapping[Gpu, float]) -> None:
        """`limits` has the share of each GPU's memory that may be in use."""
        self._limits = limits
        self._builds = False

    async def before_build(self) -> None:
        self._builds = True

    async def before_commit(self, versions: Mapping[int, ModelVersion]) -> None:
        groups = [group for model in versions.values() for group in model.config["instance_group"]]
        used = {index for group in groups if group["kind"] == "KIND_GPU" for index in group["gpus"]}
        for gpu, limit in self._limits.items():
            if self._builds and gpu.index in used and (share := await asyncio.to_thread(memory_in_use, gpu)) > limit:
                raise Unavailable(
                    f"memory limit set for GPU {gpu.index} has exceeded, model loading is rejected: with this model "
                    f"{share:.1%} of its memory is in use, and --model-load-gpu-limit allows {limit:.1%}"
                )
