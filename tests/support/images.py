"""Real container images for tests, made from this machine's own programs, and a loopback registry."""

import hashlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import tarfile
import urllib.request
from pathlib import Path

import pytest
from support.cluster import until
from support.needs import DEBIAN, require


def make_root(folder: Path, programs=("bash",), shell=True) -> Path:
    """An image's files: busybox with its applets, and these programs of the host with their libraries."""
    for name in ("bin", "usr/bin", "etc", "opt", "tmp", "var/tmp", "dev", "proc", "sys"):
        (folder / name).mkdir(parents=True)
    (folder / "etc/passwd").write_text("root:x:0:0:root:/root:/bin/sh\n")
    (folder / "etc/group").write_text("root:x:0:\n")
    for place in ("etc", "opt", "usr"):
        (folder / place / "of-the-image").write_text("image\n")
    busybox = require("busybox", "test images are made from busybox-static")
    for program in ("busybox", *programs):
        path = require(program, "a test image is made from it")
        shutil.copy(path, folder / "bin" / Path(program).name)
        for library in re.findall(
            r"/\S+", subprocess.run(["ldd", path], capture_output=True, text=True).stdout
        ):
            copy = folder / library.removeprefix(str(DEBIAN))[1:]
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(library, copy)
    for applet in subprocess.check_output([busybox, "--list"], text=True).split():
        if not (folder / "bin" / applet).exists() and (shell or applet not in ("sh", "ash")):
            (folder / "bin" / applet).symlink_to("busybox")
    (folder / "usr/bin/env").symlink_to("/bin/busybox")
    return folder


def build_sif(path: Path, programs=("bash",), shell=True) -> Path:
    """Use with the `apptainer` fixture."""
    root = make_root(path.with_suffix(".root"), programs, shell)
    subprocess.run(["apptainer", "--silent", "build", path, root], check=True)
    return path


class Registry:
    """Speaks plain HTTP, so pulls need `pull_options = ["--no-https"]`."""

    def __init__(self, address, log, layer):
        self.address = address
        self._log = log
        self._layer = layer

    def push(self, name, env=(), workdir=""):
        """Store an image with bash and busybox as `repository:tag`. Gives its full name and its digest."""
        repository, tag = name.split(":")
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine],
            "os": "linux",
            "config": {"Env": list(env), "WorkingDir": workdir},
            "rootfs": {"type": "layers", "diff_ids": [_digest(self._layer)]},
        }
        kind = "application/vnd.oci.image"
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{kind}.manifest.v1+json",
            "config": self._upload(repository, json.dumps(config).encode(), f"{kind}.config.v1+json"),
            "layers": [self._upload(repository, self._layer, f"{kind}.layer.v1.tar")],
        }
        body = json.dumps(manifest).encode()
        self._send(
            "PUT", f"http://{self.address}/v2/{repository}/manifests/{tag}", body, manifest["mediaType"]
        )
        return f"{self.address}/{name}", _digest(body)

    def layer_downloads(self, repository):
        return self._log.read_text().count(f'"GET /v2/{repository}/blobs/{_digest(self._layer)}')

    def _upload(self, repository, content, media_type):
        location = self._send("POST", f"http://{self.address}/v2/{repository}/blobs/uploads/", b"")[
            "Location"
        ]
        self._send("PUT", f"{location}&digest={_digest(content)}", content)
        return {"mediaType": media_type, "digest": _digest(content), "size": len(content)}

    def _send(self, method, url, body, media_type="application/octet-stream"):
        request = urllib.request.Request(url, body, {"Content-Type": media_type}, method=method)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.headers


def _digest(content):
    return "sha256:" + hashlib.sha256(content).hexdigest()


@pytest.fixture(scope="session")
def apptainer():
    return require("apptainer", "conda-forge has it, and squashfuse")


@pytest.fixture(scope="session")
def sif(apptainer, tmp_path_factory):
    """An image with bash and busybox."""
    return build_sif(tmp_path_factory.mktemp("images") / "tools.sif")


@pytest.fixture(scope="session")
def registry(apptainer, tmp_path_factory):
    program = require("docker-registry", "images are pulled from it")
    folder = tmp_path_factory.mktemp("registry")
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as archive:
        archive.add(make_root(folder / "root"), ".")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": str(folder / "store")}},
        "http": {"addr": f"127.0.0.1:{port}"},
        "log": {"level": "error"},
    }
    (folder / "config.yml").write_text(json.dumps(settings))
    with open(folder / "log", "wb") as log:
        server = subprocess.Popen([program, "serve", folder / "config.yml"], stdout=log, stderr=log)
    try:
        until(lambda: _is_listening(port), "the registry to listen")
        yield Registry(f"127.0.0.1:{port}", folder / "log", layer.getvalue())
    finally:
        server.terminate()
        server.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
