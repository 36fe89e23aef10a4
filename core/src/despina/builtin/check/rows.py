"""Whether a config joins requests that must run apart, or keeps apart requests that could be joined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from despina.plugins.engine import ModelVersion
from despina.plugins.errors import ConfigError
from despina.plugins.inspection import RowFinding, probe_model_rows

Config = Mapping[str, Any]


@dataclass
class RowReview:
    verdict: str = ""
    reason: str = ""
    faults: list[ConfigError] = field(default_factory=list)
    advice: list[ConfigError] = field(default_factory=list)


async def review_rows(versions: Sequence[ModelVersion], written: Config) -> RowReview:
    """`written` is the model's config before it was completed. The verdict is that of the worst version."""
    review = RowReview()
    for model in versions:
        config = model.config
        if not _could_join(config):
            continue
        joins = "dynamic_batching" in config
        finding: RowFinding | None
        if joins and "dynamic_batching" not in written:
            finding = RowFinding("independent")  # Or auto-complete would have left it off.
        else:
            finding = await probe_model_rows(model)
        if finding is None or finding.verdict == "independent":
            if not joins and not review.advice:
                review.advice.append(_invitation(config))
        else:
            subject = f"version {model.version}" if len(versions) > 1 else "the model"
            _report(review, finding, subject, joins, config["max_batch_size"] > 0)
        if finding is not None and review.verdict in ("", "independent"):
            review.verdict, review.reason = finding.verdict, finding.reason
    return review


def _could_join(config: Config) -> bool:
    if "sequence_batching" in config or "ensemble_scheduling" in config:
        return False
    if config["max_batch_size"] > 0:
        return bool(config["max_batch_size"] > 1)
    if "dynamic_batching" in config or config.get("model_transaction_policy", {}).get("decoupled"):
        return False
    tensors = [*config["input"], *config["output"]]
    return bool(config["input"]) and all(len(entry["dims"]) > 1 and entry["dims"][0] == -1 for entry in tensors)


def _report(review: RowReview, finding: RowFinding, subject: str, joins: bool, batched: bool) -> None:
    if joins and finding.verdict == "dependent":
        fix = "remove dynamic_batching"
        if not finding.batch_axis:
            fix += ", set max_batch_size to 0 and start each tensor's dims with -1"
        message = (
            f"requests are joined, but the rows of {subject} are not independent, so one client's answer "
            f"depends on another's request: {finding.reason}; {fix}"
        )
        review.faults.append(ConfigError(message, "dynamic_batching"))
        review.verdict, review.reason = finding.verdict, finding.reason
    elif joins and not finding.batch_axis:
        message = (
            f"requests are joined, but the file of {subject} shows that one client's answer can depend on another's "
            f"request: {finding.reason}; remove dynamic_batching or, if the rows are independent, export the model "
            "so that it shows this"
        )
        review.faults.append(ConfigError(message, "dynamic_batching"))
    elif joins:
        message = f"requests are joined, but nothing shows that the rows of {subject} are independent: {finding.reason}"
        review.advice.append(ConfigError(message, "dynamic_batching"))
    elif batched and finding.verdict == "unknown":
        message = (
            f"requests run one by one, and nothing shows that the rows of {subject} are independent: "
            f"{finding.reason}; if you know that they are, add dynamic_batching {{ }}"
        )
        review.advice.append(ConfigError(message, "max_batch_size"))


def _invitation(config: Config) -> ConfigError:
    if config["max_batch_size"] > 1:
        message = (
            f"max_batch_size is {config['max_batch_size']} but requests are never joined; add dynamic_batching {{ }}"
        )
    else:
        message = (
            "batching is off, though every tensor starts with a dimension of any size; if that is the batch, "
            "drop it from dims, set max_batch_size and add dynamic_batching { }"
        )
    return ConfigError(message, "max_batch_size")
