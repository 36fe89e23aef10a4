# mypy: disable-error-code="import-not-found, misc, untyped-decorator"
import bentoml

from benchmarks.functions import task


@bentoml.service(workers=1, metrics={"enabled": False}, logging={"access": {"enabled": False}})
class Sentiment:
    @bentoml.api(batchable=task.BATCH > 1, max_batch_size=max(task.BATCH, 2))
    async def sentiment(self, text: list[str]) -> list[float]:
        return task.sentiments(text)
