# mypy: disable-error-code="import-not-found, misc"
from mosec import Server, Worker

from benchmarks.functions import task


class Sentiment(Worker):
    def forward(self, data: list[dict[str, str]]) -> list[float]:
        return task.sentiments([each["text"] for each in data])


if __name__ == "__main__":
    server = Server()
    server.append_worker(Sentiment, max_batch_size=task.BATCH, max_wait_time=task.WAIT_MS)
    server.run()
