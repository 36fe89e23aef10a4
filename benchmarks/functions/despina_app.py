import despina
from benchmarks.functions import task


@despina.model(max_batch_size=task.BATCH, max_queue_delay_ms=task.WAIT_MS)
def sentiment(text: list[str]) -> list[float]:
    return task.sentiments(text)
