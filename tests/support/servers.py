"""A web server and an S3 server on loopback."""

import logging
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from uuid import uuid4

import pytest


class Web:
    """Serves `folder` at `url`, with index pages."""

    def __init__(self, folder):
        self.folder = folder
        self.url = ""
        self.requests = []  # each GET's path and query
        self.faults = []  # for the next GETs, in turn: a status, "truncate", or ("cut", bytes to send)
        self.head_faults = []  # statuses for the next HEADs
        self.ranges = False  # whether it can start in the middle of a file
        self.starts = []  # where each GET that it served began
        self.sent = []  # each request's method and headers
        self.redirects = {}  # by path
        self.gates = {}  # by path: an Event, until which only half of the file is sent
        self.headers = {}  # added to every answer

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"{self.url}/{name}"

    def hold(self, name):
        """Gives the Event that lets the second half of this file go."""
        return self.gates.setdefault(f"/{name}", threading.Event())


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, web, *arguments):
        self.web = web
        super().__init__(*arguments, directory=web.folder)

    def do_GET(self):
        self.web.requests.append(self.path)
        fault = self.web.faults.pop(0) if self.web.faults else None
        if isinstance(fault, int):
            self.send_error(fault)
        elif self.path in self.web.redirects:
            self.send_response(302)
            self.send_header("Location", self.web.redirects[self.path])
            self.end_headers()
        elif file := self._send_part_head() or self.send_head():
            with file, suppress(ConnectionError):
                self._send(file, -1 if fault == "truncate" else fault and fault[1])

    def do_HEAD(self):
        if self.web.head_faults:
            self.send_error(self.web.head_faults.pop(0))
        else:
            super().do_HEAD()

    def do_PUT(self):
        self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n" * ("Expect" in self.headers))
        self.web.put(self.path[1:], self.rfile.read(int(self.headers.get("Content-Length", 0))))
        self.send_response(200)
        self.end_headers()

    def _send(self, file, cut):
        start = file.tell()
        self.web.starts.append(start)
        content, gate = file.read()[:cut], self.web.gates.get(self.path)
        half = max(0, (start + len(content)) // 2 - start)
        self.wfile.write(content[:half])
        if gate:
            gate.wait(300)
        self.wfile.write(content[half:])

    def _send_part_head(self):
        path, asked = self.translate_path(self.path), self.headers.get("Range")
        start = int(asked.removeprefix("bytes=").rstrip("-")) if asked and self.web.ranges else 0
        if not 0 < start < (size := os.path.getsize(path) if start else 0):
            return None
        self.send_response(206)
        self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.send_header("Content-Length", size - start)
        self.send_header("Last-Modified", self.date_time_string(os.path.getmtime(path)))
        self.end_headers()
        file = open(path, "rb")  # noqa: SIM115 (the caller closes it)
        file.seek(start)
        return file

    def end_headers(self):
        self.web.sent.append((self.command, {name.lower(): value for name, value in self.headers.items()}))
        for name, value in self.web.headers.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def web(tmp_path_factory):
    site = Web(tmp_path_factory.mktemp("web"))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, site)) as server:
        site.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        for gate in site.gates.values():
            gate.set()
        server.shutdown()


class S3:
    """A new bucket. `env` holds the variables that lead to it; the fixture has set them in this process."""

    def __init__(self, env):
        import boto3

        self.env = env
        self.client = boto3.Session().client("s3", endpoint_url=env["AWS_ENDPOINT_URL"])
        self.bucket = f"test-{uuid4().hex[:12]}"
        self.url = f"s3://{self.bucket}"
        self.client.create_bucket(Bucket=self.bucket)

    def put(self, key, content):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=content)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def keys(self):
        return [item["Key"] for item in self.client.list_objects_v2(Bucket=self.bucket).get("Contents", [])]

    def tags(self, key):
        tags = self.client.get_object_tagging(Bucket=self.bucket, Key=key)["TagSet"]
        return {tag["Key"]: tag["Value"] for tag in tags}


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def s3(s3_endpoint, monkeypatch, tmp_path_factory):
    settings = tmp_path_factory.mktemp("aws")
    (settings / "config").touch()
    (settings / "credentials").write_text("[lab]\naws_access_key_id = lab\naws_secret_access_key = dummy\n")
    env = {
        "AWS_ENDPOINT_URL": s3_endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(settings / "config"),
        "AWS_SHARED_CREDENTIALS_FILE": str(settings / "credentials"),
    }
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    if "s3fs" in sys.modules:  # a connection remembers the variables that it was made under
        sys.modules["s3fs"].S3FileSystem.clear_instance_cache()
    return S3(env)
