"""A stand-in for Google Cloud Storage on loopback, with the part of its JSON API that reading takes."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from support.needs import lacking


class GoogleStorage:
    """`env` holds the variables that lead to it; the fixture has set them in this process."""

    def __init__(self):
        self.env = {}
        self.objects = {}  # by bucket and key
        self.refusals = {}  # a status for each bucket that is not public
        self.cuts = []  # for the next downloads, in turn: the bytes to send before the connection breaks
        self.starts = []  # where each download began
        self.authorized = False  # some request had credentials

    def put(self, url, content):
        bucket, _, key = url.removeprefix("gs://").partition("/")
        self.objects[bucket, key] = content.encode() if isinstance(content, str) else content
        return url

    def describe(self, bucket, key):
        content = self.objects[bucket, key]
        etag = hashlib.sha256(content).hexdigest()[:8]
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": key,
            "size": str(len(content)),
            "etag": etag,
        }

    def listing(self, bucket, prefix, delimiter):
        keys = sorted(key for its, key in self.objects if its == bucket and key.startswith(prefix))
        deeper = [key for key in keys if delimiter and "/" in key[len(prefix) :]]
        return {
            "kind": "storage#objects",
            "items": [self.describe(bucket, key) for key in keys if key not in deeper],
            "prefixes": sorted({key[: key.index("/", len(prefix)) + 1] for key in deeper}),
        }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        storage, url = self.server.storage, urlsplit(self.path)
        storage.authorized |= "Authorization" in self.headers
        query = dict(parse_qsl(url.query))
        bucket, _, key = url.path.partition("/storage/v1/b/")[2].partition("/o")
        key = unquote(key[1:])
        if status := storage.refusals.get(bucket):
            self._json({"error": {"code": status, "message": "Anonymous caller has no access."}}, status)
        elif not key:
            self._json(storage.listing(bucket, query.get("prefix", ""), query.get("delimiter")))
        elif (bucket, key) not in storage.objects:
            self._json({"error": {"code": 404, "message": "No such object"}}, 404)
        elif query.get("alt") == "media":
            self._download(storage, storage.objects[bucket, key])
        else:
            self._json(storage.describe(bucket, key))

    def _download(self, storage, content):
        start = int(self.headers.get("Range", "0").removeprefix("bytes=").rstrip("-"))
        storage.starts.append(start)
        self.send_response(206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(content) - 1}/{len(content)}")
        self.send_header("Content-Length", len(content) - start)
        self.end_headers()
        self.wfile.write(content[start:][: storage.cuts.pop(0) if storage.cuts else None])

    def _json(self, answer, status=200):
        self.send_response(status)
        self.send_header("Content-Length", len(body := json.dumps(answer).encode()))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    def handle_error(self, *_):
        """gcsfs asks two questions at once, and hangs up on the slower one."""


@pytest.fixture
def gcs(monkeypatch, tmp_path_factory):
    if not find_spec("gcsfs"):
        lacking("gcsfs is not installed")
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.storage = storage = GoogleStorage()
        storage.env = {
            "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{server.server_port}",
            # With no credentials to find, the token is the anonymous one.
            "CLOUDSDK_CONFIG": str(tmp_path_factory.mktemp("gcloud")),
            "GOOGLE_APPLICATION_CREDENTIALS": "",
            # Each of these keeps gcsfs away from the metadata server.
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
        }
        for name, value in storage.env.items():
            monkeypatch.setenv(name, value)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield storage
        server.shutdown()
