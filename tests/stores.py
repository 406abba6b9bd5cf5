"""Object stores on the loopback interface, and a proxy that makes their requests fail.

Every client here gets a loopback endpoint and explicit keys, so none looks for a cloud.
"""

import base64
import hmac
import http.client
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

KEY, SECRET = "loopback-key-id", "loopback-secret-5f2a9c"
BUCKET = "runs"
_ACCOUNT, _ACCOUNT_KEY = "loopback", base64.b64encode(SECRET.encode()).decode()
_PAUSE = timedelta(milliseconds=1)
_RETRIES = {
    "max_retries": 3,
    "retry_timeout": timedelta(minutes=1),
    "backoff": {"init_backoff": _PAUSE, "max_backoff": 5 * _PAUSE, "base": 2},
}


def s3_options(port):
    keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
    return {"endpoint": f"http://127.0.0.1:{port}", **keys, "retry_config": _RETRIES}


def new_url(scheme="s3"):
    return f"{scheme}://{BUCKET}/{secrets.token_hex(4)}"


def minio_program():
    """`make minio` installs it beside the Python of the virtual environment."""
    installed = Path(sys.prefix) / "minio/bin/minio"
    return os.environ.get("MINIO") or (installed if installed.exists() else shutil.which("minio"))


@contextmanager
def moto():
    """Gives the port. S3 takes one conditional put at a time, and moto needs a lock for that."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application, lock = create_backend_app("s3"), threading.Lock()

    def one_at_a_time(environment, respond):
        with lock:
            return list(application(environment, respond))

    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        _make_bucket(server.server_port)
        yield server.server_port
    finally:
        server.shutdown()


@contextmanager
def minio(within=None):
    """Gives the port."""
    port = _free_port()
    environment = {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "PATH": os.environ["PATH"]}
    environment |= {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
    with tempfile.TemporaryDirectory(dir=within) as folder:
        command = [minio_program(), "server", "--quiet", "--address", f"127.0.0.1:{port}"]
        environment["HOME"] = os.path.realpath(folder)
        with subprocess.Popen([*command, f"{folder}/data"], env=environment) as server:
            try:
                _wait_for(port, server)
                _make_bucket(port)
                yield port
            finally:
                server.kill()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _wait_for(port, server, path="/minio/health/cluster", status=200):
    for _ in range(1200):
        assert server.poll() is None, "the server did not start"
        try:
            connection = http.client.HTTPConnection("127.0.0.1", port)
            connection.request("GET", path)
            if connection.getresponse().status == status:
                return
        except OSError:
            pass
        time.sleep(0.05)
    raise TimeoutError("the server did not answer")


def boto(port):
    """A client that shares nothing with stepwell's."""
    from botocore.session import get_session

    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    return get_session().create_client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)


def flip_a_bit(port, url, ending):
    """In the middle of the one object under `url` whose name has that `ending`."""
    client, prefix = boto(port), url.partition(f"{BUCKET}/")[2]
    listed = client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/")["Contents"]
    (key,) = (each["Key"] for each in listed if each["Key"].endswith(ending))
    data = bytearray(client.get_object(Bucket=BUCKET, Key=key)["Body"].read())
    data[len(data) // 2] ^= 1
    client.put_object(Bucket=BUCKET, Key=key, Body=bytes(data))


def _make_bucket(port):
    boto(port).create_bucket(Bucket=BUCKET)


class Proxy(ThreadingHTTPServer):
    """Forwards to a store. `rule(method, path, headers)` may give something else to do.

    That is an HTTP status to answer with, "drop" to hang up, or "lose" to forward the request and
    then hang up.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Forward)
        self.target, self.rule = target, None
        self.extra_headers = lambda headers: {}
        self.requests, self.fetched = [], 0
        self.lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


class _Forward(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def forward(self):
        proxy, method = self.server, self.command
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with proxy.lock:
            proxy.requests.append((method, self.path))
        action = proxy.rule and proxy.rule(method, self.path, self.headers)
        if isinstance(action, int):
            # As S3 does, the error quotes the request's credentials.
            quoted = self.headers["Authorization"]
            text = f"<Error><Code>Injected{action}</Code><Message>{quoted}</Message></Error>"
            return self.answer(action, {"Content-Length": len(text)}, text.encode())
        if action != "drop":
            connection = http.client.HTTPConnection("127.0.0.1", proxy.target)
            connection.request(method, self.path, body, dict(self.headers))
            reply = connection.getresponse()
            content = reply.read()
            connection.close()
        if action in ("drop", "lose"):
            self.close_connection = True
            return None
        with proxy.lock:
            proxy.fetched += len(content)
        skipped = ("transfer-encoding", "connection")
        headers = {k.title(): v for k, v in reply.getheaders() if k.lower() not in skipped}
        headers |= proxy.extra_headers(headers)
        return self.answer(reply.status, {"Content-Length": len(content), **headers}, content)

    def answer(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

    def log_message(self, *arguments):
        pass


@contextmanager
def azurite():
    """Microsoft's emulator of Azure's blob storage (`npm install azurite`). Gives the port."""
    port = _free_port()
    command = [azurite_program(), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{_ACCOUNT}:{_ACCOUNT_KEY}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            _wait_for(port, server, "/", 400)
            _make_container(port)
            yield port
        finally:
            server.kill()


def azurite_program():
    return os.environ.get("AZURITE") or shutil.which("azurite-blob")


def azure_options(port):
    keys = {"account_name": _ACCOUNT, "account_key": _ACCOUNT_KEY, "retry_config": _RETRIES}
    return {"endpoint": f"http://127.0.0.1:{port}/{_ACCOUNT}", **keys}


def _make_container(port):
    """With Azure's shared-key signature, since obstore makes no containers."""
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    lines += [f"/{_ACCOUNT}/{_ACCOUNT}/{BUCKET}", "restype:container"]
    signature = hmac.digest(SECRET.encode(), "\n".join(lines).encode(), "sha256")
    headers["Authorization"] = f"SharedKey {_ACCOUNT}:{base64.b64encode(signature).decode()}"
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("PUT", f"/{_ACCOUNT}/{BUCKET}?restype=container", headers=headers)
    assert connection.getresponse().status == 201
