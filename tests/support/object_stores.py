"""Object stores on loopback: a real S3 server, and a small stand-in for the three clouds' read APIs."""

import contextlib
import email.utils
import hashlib
import http.server
import socket
import subprocess
import threading
import urllib.parse
from xml.sax.saxutils import escape

import httpx
from obstore.store import S3Store
from support.programs import program
from support.triton import wait_until

KEY, SECRET = "despina-test", "not-a-real-secret"


class Minio:
    """Has one bucket, `bucket`. It can be stopped and started again on the same port."""

    def __init__(self, folder):
        self._folder = folder
        self._program = program("minio")
        (folder / "data/bucket").mkdir(parents=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"

    def start(self):
        env = {"HOME": str(self._folder), "MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        command = [self._program, "server", "--quiet", f"--address={self.address}", self._folder / "data"]
        self._process = subprocess.Popen(command, env=env)
        wait_until(self._ready, 120)

    def _ready(self):
        assert self._process.poll() is None, "minio has exited"
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"http://{self.address}/minio/health/cluster", trust_env=False).is_success

    def stop(self):
        self._process.kill()
        self._process.wait()

    def store(self, prefix):
        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "endpoint": f"http://{self.address}"}
        return S3Store("bucket", prefix=prefix, client_options={"allow_http": True}, **keys)


class StandIn(http.server.ThreadingHTTPServer):
    """Serves `objects` from any bucket, two to a page, and records each request's authorization."""

    def __init__(self, objects, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.objects = objects
        self.authorizations = []
        self.refusals = 0
        """How many more requests get a 503."""
        self.url = f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.authorizations.append(self.headers["Authorization"])
        if self.server.refusals:
            self.server.refusals -= 1
            self.send_error(503)
            return
        url = urllib.parse.urlsplit(self.path)
        key = urllib.parse.unquote(url.path).lstrip("/").partition("/")[2]
        body = self.server.objects[key] if key else self._page(dict(urllib.parse.parse_qsl(url.query))).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.md5(body).hexdigest())
        self.send_header("Last-Modified", email.utils.formatdate(1e9, usegmt=True))
        self.end_headers()
        self.wfile.write(body)

    def do_DELETE(self):
        del self.server.objects[urllib.parse.unquote(self.path).lstrip("/").partition("/")[2]]
        self.send_response(204)
        self.end_headers()

    def _page(self, query):
        keys = sorted(key for key in self.server.objects if key.startswith(query.get("prefix", "")))
        start = int(query.get("marker") or query.get("continuation-token") or 0)
        azure, rows = "restype" in query, ""
        for key in keys[start : start + 2]:
            body = self.server.objects[key]
            tag = hashlib.md5(body).hexdigest()
            rows += (
                f"<Blob><Name>{escape(key)}</Name><Properties><Content-Length>{len(body)}</Content-Length>"
                f"<Last-Modified>{email.utils.formatdate(1e9, usegmt=True)}</Last-Modified><Etag>{tag}</Etag>"
                "<Content-Type>application/octet-stream</Content-Type></Properties></Blob>"
                if azure
                else f"<Contents><Key>{escape(key)}</Key><Size>{len(body)}</Size><ETag>{tag}</ETag>"
                "<LastModified>2001-09-09T01:46:40Z</LastModified></Contents>"
            )
        more = "NextMarker" if azure else "NextContinuationToken"
        more = f"<{more}>{start + 2}</{more}>" * (start + 2 < len(keys))
        if azure:
            return f"<EnumerationResults><Blobs>{rows}</Blobs>{more}</EnumerationResults>"
        return f"<ListBucketResult>{rows}{more}</ListBucketResult>"

    def log_message(self, *arguments):
        pass
