"""The executor of a CWL job: runs cwltool with hpcwdl's images, then lists what is to be delivered."""

import io
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
from cwltool.context import LoadingContext
from cwltool.main import main as cwltool
from cwltool.process import Process
from cwltool.workflow import default_make_tool

from hpcwdl.containers.runtime import (
    GPU_VARIABLES,
    USER_SETTINGS,
    exec_options,
    find_runtime,
    missing_runtime,
)
from hpcwdl.json_values import map_texts
from hpcwdl.model import Json
from hpcwdl.tes.runner import NESTED_IMAGES
from hpcwdl.tibanna.cwl import CwlInputs, CwlSettings
from hpcwdl.tibanna.targets import WorkflowOutput, named_outputs

_TIBANNA_OPTIONS = ("--enable-dev", "--non-strict", "--no-read-only", "--disable-color")
_PASSED_ON = ("HPCWDL_", *GPU_VARIABLES)
_WRAPPER = """#!/bin/sh
PATH=$PATH:{folder}
[ "$2" = run ] || [ "$2" = exec ] || exec {program} "$@"
quiet=$1 verb=$2
shift 2
for word; do
  case $word in {native}) verb=exec ;; esac
done
exec {program} "$quiet" "$verb" {options} "$@"
"""


def main(inputs_file: str, settings_file: str, manifest: str) -> int:
    inputs = msgspec.json.decode(Path(inputs_file).read_bytes(), type=CwlInputs)
    settings = msgspec.json.decode(Path(settings_file).read_bytes(), type=CwlSettings)
    images = msgspec.json.decode(os.environ.pop(NESTED_IMAGES, "{}"))
    job = Path(inputs.root, "inputs.json")
    job.write_bytes(msgspec.json.encode(map_texts(inputs.files, _file_object) | inputs.parameters))
    arguments = [
        *_TIBANNA_OPTIONS,
        *(_container_arguments(settings, images) if images else ["--no-container"]),
        *(f"--preserve-environment={name}" for name in os.environ if name.startswith(_PASSED_ON)),
        *(f"--outdir={inputs.root}/out", f"--tmp-outdir-prefix={inputs.root}/tmp/"),
        *settings.arguments,
        *(Path(settings.main).absolute().as_uri(), job.as_uri()),
    ]
    printed = io.StringIO()
    loading = LoadingContext(
        {"construct_tool_object": partial(_make_tool, images), "enable_dev": True, "strict": False}
    )
    if code := cwltool(arguments, stdout=printed, loadingContext=loading):
        return code
    print(printed.getvalue())
    values = msgspec.json.decode(printed.getvalue() or "{}")
    results = {name: _workflow_output(value) for name, value in values.items() if value is not None}
    try:
        Path(manifest).write_bytes(msgspec.json.encode(named_outputs(settings.targets, results)))
    except ValueError as error:
        Path(manifest).write_bytes(msgspec.json.encode(str(error)))
    return 0


def _file_object(path: str) -> Json:
    return {"class": "Directory" if os.path.isdir(path) else "File", "location": Path(path).as_uri()}


def _container_arguments(settings: CwlSettings, images: dict[str, str]) -> list[str]:
    """cwltool's options for containers.

    cwltool calls `singularity`, so a script of that name goes on PATH. It starts the site's runtime with the
    site's options.
    """
    runtime = find_runtime(settings.runtime, os.environ)
    if runtime is None:
        sys.exit(missing_runtime(settings.runtime))
    for name in [name for name in os.environ if name.startswith(USER_SETTINGS)]:
        del os.environ[name]
    folder = tempfile.mkdtemp()
    wrapper = Path(folder, "singularity")
    # cwltool uses `run`, for Docker's entrypoints. In any other image that would not start the command.
    native = [path for path in images.values() if not _is_from_docker(runtime, path)]
    options = exec_options(settings.container_options, os.environ["HPCWDL_GPU"] != "0")
    # We cannot try again with this option, as the launcher does, once cwltool has failed a step.
    if not os.access("/dev/fuse", os.R_OK | os.W_OK):
        options.append("--unsquash")
    wrapper.write_text(
        _WRAPPER.format(
            program=shlex.quote(runtime),
            folder=shlex.quote(os.path.dirname(runtime)),
            native="|".join(map(shlex.quote, native or ["/no-image"])),
            options=shlex.join(options),
        )
    )
    wrapper.chmod(0o700)
    os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
    os.environ.setdefault("CWL_SINGULARITY_CACHE", folder)
    return ["--singularity", "--no-net"]  # the second shares the node's network, as Tibanna does


def _is_from_docker(runtime: str, image: str) -> bool:
    return (
        b"OCI_ENTRYPOINT"
        in subprocess.run([runtime, "inspect", "--runscript", image], capture_output=True).stdout
    )


def _make_tool(images: dict[str, str], document: Json, context: LoadingContext) -> Process:
    """Make a tool as cwltool does, but with local copies of its images, or with none."""
    tool = default_make_tool(document, context)
    # A step's own requirements reach its tool through the context, so those are covered too.
    for entries in (tool.requirements, tool.hints):
        for entry in [entry for entry in entries if entry["class"] == "DockerRequirement"]:
            name = entry.get("dockerPull") or entry.get("dockerImageId")
            if not images:
                entries.remove(entry)
            elif name in images:
                entry.pop("dockerPull", None)
                entry["dockerImageId"] = images[str(name)]
    return tool


def _file_objects(value: Json) -> Iterator[Json]:
    if isinstance(value, dict) and value.get("class") in ("File", "Directory"):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _file_objects(item)


def _workflow_output(value: Json) -> WorkflowOutput:
    files = list(_file_objects(value))
    secondary = [one["path"] for file in files for one in file.get("secondaryFiles", ())]
    return WorkflowOutput([file["path"] for file in files], files != [value], secondary)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
