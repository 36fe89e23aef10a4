# mypy: disable-error-code="import-not-found, misc"
import litserve

from benchmarks.functions import task


class Sentiment(litserve.LitAPI):
    def predict(self, data: list[dict[str, str]]) -> list[float]:
        return task.sentiments([each["text"] for each in data])


if __name__ == "__main__":
    api = Sentiment(max_batch_size=task.BATCH, batch_timeout=task.WAIT_MS / 1000)
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=True)
    server.run("127.0.0.1", task.PORT, log_level="warning", access_log=False, generate_client_file=False)
