"""The backend's model class."""

import copy
from collections.abc import Sequence
from typing import Any

from despina.backend import Context, Error, Names, Request, RequestModel, complete_config
from despina_huggingface import graphs
from despina_huggingface.batching import BatchLimits, Item
from despina_huggingface.inspection import is_timm
from despina_huggingface.loading import concurrent_batches, load_task, pytorch_has_gpu
from despina_huggingface.options import Options, read_options
from despina_huggingface.packages import installed
from despina_huggingface.pool import BatchPool, Observer
from despina_huggingface.settings import Settings, labels_of
from despina_huggingface.signatures import Signature, signature_of
from despina_huggingface.tasks.base import Task

_SORTED_REQUESTS = 64
"""How many requests' rows may wait here to be sorted. Later requests wait in the server's queue."""


def _labels(options: Options) -> list[str]:
    """Those of the output `scores`, for a task whose labels are the model's own."""
    if options.task not in ("text-classification", "image-classification"):
        return []
    try:
        config = Settings.of_folder(options.folder).object("config.json")
        if is_timm(config):
            # Its labels come with timm, and not with its files.
            from despina_huggingface.library import transformers

            names = transformers.AutoConfig.from_pretrained(options.folder).id2label
            config = {"id2label": {str(index): name for index, name in names.items()}}
        return labels_of(config)
    except Error as error:
        raise Error(f"{options.folder} cannot be served: {error.message}", error.code) from None


def _signature(options: Options) -> Signature:
    return signature_of(options.task, len(_labels(options)))


class HuggingFaceModel(RequestModel):
    """Tokenizes requests, and hands them to the pool that the version's instances share."""

    @classmethod
    def can_use_gpu(cls) -> bool:
        if installed("onnxruntime") and graphs.CUDA in graphs.import_onnxruntime().get_available_providers():
            return True
        return pytorch_has_gpu()

    @classmethod
    def describe(cls, context: Context) -> dict[str, Any]:
        options = read_options(context)
        signature, written = _signature(options), context.config
        limit = written["max_batch_size"] or signature.max_batch_size
        config = copy.deepcopy(complete_config(context, signature.inputs, signature.outputs, batch_limit=limit))
        if context.auto_complete and not written["input"]:
            optional = [spec.name for spec in signature.inputs if spec.optional]
            config["input"] += [config["input"][0] | {"name": name, "optional": True} for name in optional]
        # Routes read the task here.
        config["parameters"]["task"] = {"string_value": options.task}
        return config

    @classmethod
    def describe_names(cls, context: Context) -> Names:
        labels = _labels(read_options(context))
        return Names(labels={"scores": labels}) if labels else Names()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._options = options = read_options(context)
        self._pool = context.shared(("pool", options.gpu), lambda: _make_pool(context, options))
        self._observe = _observer(context, self._pool.task)
        self._pool.open()
        # Priorities, timeouts and limits apply in the server's queue, so with any of them requests stay there.
        batcher = context.config.get("dynamic_batching", {})
        has_policy = any(batcher.get(key) for key in ("priority_levels", "default_queue_policy"))
        self._backlog = 0 if has_policy else _SORTED_REQUESTS

    def execute(self, requests: Sequence[Request]) -> None:
        self._pool.submit(requests, self._observe)
        self._pool.wait_for_room(self._backlog)

    def metadata(self) -> dict[str, Any]:
        options, task = self._options, self._pool.task
        facts = {"task": options.task, "runtime": task.runtime, "precision": options.precision}
        return facts | task.properties() | {"plain": _signature(options).plain}

    def close(self) -> None:
        self._pool.close()


def _make_pool(context: Context, options: Options) -> BatchPool:
    task = load_task(options, context.cores, context.cache, context.logger)
    if not task.can_batch:
        context.logger.info("each text runs alone, since padding or other rows change this model's results")
    threads = concurrent_batches(options, task.runtime, context.cores)
    limits = _limits(options, task, max(context.cores // threads, 1))
    return BatchPool(task, limits, threads, context.logger)


def _limits(options: Options, task: Task, cores: int) -> BatchLimits:
    """Padding is worth what one more call of the runtime would cost: a few tokens on a core, and hundreds on a GPU."""
    if options.task == "transcription" or not task.can_batch:
        return BatchLimits(tokens=1, padding=0)
    if options.task == "image-classification":
        return BatchLimits(tokens=4 * cores if options.gpu is None else 32, padding=0)
    if options.gpu is not None:
        return BatchLimits(tokens=options.max_batch_tokens or 16384, padding=1024)
    padding = 16 if task.runtime == "pytorch" else 6
    return BatchLimits(tokens=options.max_batch_tokens or 384 * cores, padding=padding * cores)


def _observer(context: Context, task: Task) -> Observer:
    """The server's own compute time ends when `execute` returns, which is before the model has run."""
    labels = {"model": context.name, "version": str(context.version)}
    buckets = (0.001, 0.004, 0.016, 0.064, 0.25, 1, 4, 16, 64)
    times = context.metrics.series(
        "histogram",
        "huggingface_batch_seconds",
        "Time in the model, for each batch",
        labels=labels,
        buckets=buckets,
    )
    if not task.reads_text:
        return lambda batch, seconds: times.observe(seconds)
    tokens = context.metrics.series(
        "counter", "huggingface_tokens_total", "Tokens read, without padding", labels=labels
    )

    def observe(batch: list[Item], seconds: float) -> None:
        times.observe(seconds)
        tokens.add(sum(item.length for item in batch))

    return observe
