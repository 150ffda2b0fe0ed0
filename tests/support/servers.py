"""A web server and an S3 server on loopback."""

import logging
import os
import sys
import threading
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
        self.faults = []  # for the next GETs, in turn: a status, or "truncate"
        self.headers = {}  # added to every answer

    def put(self, name, content):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return f"{self.url}/{name}"


class _Handler(SimpleHTTPRequestHandler):
    def __init__(self, web, *arguments):
        self.web = web
        super().__init__(*arguments, directory=web.folder)

    def do_GET(self):
        self.web.requests.append(self.path)
        fault = self.web.faults.pop(0) if self.web.faults else None
        if fault is None:
            super().do_GET()
        elif fault == "truncate":
            with self.send_head() as file:
                self.wfile.write(file.read()[:-1])
        else:
            self.send_error(fault)

    def end_headers(self):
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
