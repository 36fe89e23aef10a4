"""nginx as a reverse proxy in front of a server's HTTP port."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.method import BenchmarkError
from benchmarks.servers import free_ports
from tests.support.programs import program

_CONFIG = """
{user} daemon off; master_process off; pid {folder}/pid; error_log {folder}/log warn;
events {{ worker_connections 1024; }}
http {{
    access_log off;
    {temporary_paths}
    upstream models {{ server 127.0.0.1:{upstream}; keepalive 64; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://models;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_set_header Host $host;
            proxy_set_header X-Real-IP $remote_addr;
            proxy_set_header X-Forwarded-For $proxy_add_x_forwarded_for;
        }}
    }}
}}
"""


@contextlib.contextmanager
def proxy(upstream: int) -> Iterator[int]:
    """Yields its port. It runs on the caller's core, which is the load's."""
    (port,) = free_ports(1)
    with tempfile.TemporaryDirectory(prefix="despina-bench-") as folder:
        paths = " ".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
        # As root it would look up `nobody`, which is not a group everywhere.
        user = "user root root;" if os.getuid() == 0 else ""
        config, log = Path(folder, "nginx.conf"), Path(folder, "log")
        config.write_text(_CONFIG.format(user=user, folder=folder, temporary_paths=paths, upstream=upstream, port=port))
        with subprocess.Popen([program("nginx"), "-p", folder, "-e", log, "-c", config]) as process:
            try:
                while not _listening(port):
                    if process.poll() is not None:
                        raise BenchmarkError(f"nginx did not start:\n{log.read_text()}")
                    time.sleep(0.01)
                yield port
            finally:
                process.terminate()


def _listening(port: int) -> bool:
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0
