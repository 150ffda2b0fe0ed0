"""A CWL job as a task: cwltool runs on the node, and starts each tool's container itself."""

import shlex
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import msgspec
from msgspec import Struct

from hpcwdl.errors import BadInput, install_advice
from hpcwdl.model import Json
from hpcwdl.readers.cells import guess
from hpcwdl.readers.documents import parse_yaml
from hpcwdl.readers.text import read_text
from hpcwdl.site.settings import ContainersTable
from hpcwdl.tes.task import TesExecutor, TesInput, TesTask
from hpcwdl.tibanna.inputs import ROOT, InputLayout
from hpcwdl.tibanna.schema import Args, FieldError
from hpcwdl.tibanna.targets import Targets

INPUTS = f"{ROOT}/job.json"
SETTINGS = f"{ROOT}/settings.json"
MANIFEST = f"{ROOT}/outputs.json"


class CwlInputs(Struct):
    """A CWL job's inputs. They name declared paths, which the runner rewrites for the host."""

    root: str
    files: dict[str, Json]
    parameters: dict[str, Json]


class CwlSettings(Struct):
    """The part of a CWL job that reaches cwltool's driver unchanged."""

    main: str
    arguments: list[str]
    targets: Targets
    runtime: str | None
    container_options: list[str]


def require_cwltool() -> None:
    if find_spec("cwltool") is None:
        raise FieldError("args.language", f"CWL needs cwltool; {install_advice('cwl')}")


def read_arguments(args: Args) -> list[str]:
    if "draft" in args.cwl_version:
        raise FieldError(
            "args.cwl_version", f"{args.cwl_version} is not supported; cwl-upgrader converts it to v1"
        )
    try:
        return shlex.split(args.run_args)
    except ValueError as error:
        raise FieldError("args.run_args", str(error).lower()) from None


def complete_task(
    task: TesTask,
    args: Args,
    layout: InputLayout,
    targets: Targets,
    env: dict[str, str],
    site: ContainersTable,
) -> None:
    """Add the executor that runs cwltool to a task, with the files that it reads."""
    arguments = [f"--preserve-environment={name}" for name in env] + read_arguments(args)
    options = [*site.options, *(f"--bind={bind}" for bind in site.binds)]
    settings = CwlSettings(args.cwl_main_filename or "", arguments, targets, site.runtime, options)
    inputs = CwlInputs(ROOT, layout.arguments, guess(args.input_parameters))
    task.inputs += [
        TesInput(INPUTS, content=msgspec.json.encode(inputs).decode(), script=True),
        TesInput(SETTINGS, content=msgspec.json.encode(settings).decode()),
    ]
    driver = [sys.executable, "-I", "-m", "hpcwdl.tibanna.cwl_driver", INPUTS, SETTINGS, MANIFEST]
    task.executors = [TesExecutor(driver, workdir=layout.workdir, env=env)]
    task.manifest = MANIFEST


def read_documents(folder: str, names: tuple[str, ...]) -> list[Json]:
    """The workflow's files that are YAML or JSON, the main one first. Others may be scripts or data."""
    documents = []
    for name in names:
        try:
            documents.append(parse_yaml(read_text(Path(folder, name)), name))
        except BadInput as error:
            if name == names[0] or name.endswith(".cwl"):
                raise FieldError(
                    "args.cwl_main_filename" if name == names[0] else "args.cwl_child_filenames", str(error)
                ) from None
    return documents


def images_in(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(image := value.get("dockerPull") or value.get("dockerImageId"), str):
            yield str(image)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from images_in(item)


def output_names(document: Json) -> list[str] | None:
    """The names of a document's outputs, or None where it does not list them plainly."""
    outputs = document.get("outputs") if isinstance(document, dict) else None
    if isinstance(outputs, list) and all(isinstance(output, dict) and "id" in output for output in outputs):
        outputs = {output["id"]: None for output in outputs}
    if not isinstance(outputs, dict) or any(name.startswith("$") for name in outputs):
        return None
    return [str(name).rpartition("#")[2].rpartition("/")[2] for name in outputs]
