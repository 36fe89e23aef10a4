"""A real Redis on loopback."""

import contextlib
import socket
import subprocess

import redis
from support.programs import program
from support.triton import wait_until

PASSWORD = "a secret, with=signs"


class Redis:
    """It can be stopped and started again on the same port. `flags` make it a server's response cache."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self._folder = folder
        self.client = redis.Redis("127.0.0.1", self.port, password=PASSWORD)
        settings = ("host=127.0.0.1", f"port={self.port}", f"password={PASSWORD}", "socket_timeout=30000")
        self.flags = [f"--cache-config=redis,{setting}" for setting in settings]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.stop()

    def start(self):
        options = ["--bind", "127.0.0.1", "--port", str(self.port), "--save", "", "--requirepass", PASSWORD]
        self.process = subprocess.Popen(
            [program("redis-server"), *options], cwd=self._folder, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)

    def _answers(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()

    def stop(self):
        self.process.kill()
        self.process.wait()
