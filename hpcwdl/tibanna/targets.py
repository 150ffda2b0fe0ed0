"""A job's output targets, and the outputs to deliver for them once the results are known."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import takewhile
from urllib.parse import parse_qsl

from msgspec import Struct

from hpcwdl.model import Json
from hpcwdl.tes.places import join
from hpcwdl.tes.task import TesOutput
from hpcwdl.tibanna.inputs import ROOT, file_key_path, object_place
from hpcwdl.tibanna.schema import Args, FieldError, convert, without_blanks

_PAIRED_SUFFIX = 3  # Tibanna pairs a secondary file with its target by this many last characters


class Target(Struct, omit_defaults=True):
    """Where one output is to be delivered, and how."""

    place: str  # ends with a slash where it is a prefix
    field: str
    tags: dict[str, str] = {}
    unzip: bool = False


class Targets(Struct, omit_defaults=True):
    """All the output targets of one job."""

    bucket: str  # the output bucket's place, with a slash
    primary: dict[str, Target] = {}  # by the name of an output, or by a declared path
    secondary: dict[str, list[Target]] = {}
    alternatives: dict[str, list[str]] = {}


class WorkflowOutput(Struct):
    """The files of one output of a workflow."""

    paths: list[str]
    is_array: bool = False
    secondary: list[str] | None = None  # None where the language has no such files


class _TargetObject(Struct, forbid_unknown_fields=True):
    """An output target that is written as an object."""

    object_key: str | None = None
    object_prefix: str | None = None
    bucket_name: str | None = None
    unzip: bool = False
    tag: str | None = None


def read_targets(args: Args, buckets: Mapping[str, str]) -> Targets:
    """Raises FieldError."""
    bucket = args.output_S3_bucket
    targets = Targets(object_place(bucket, "", buckets, "args.output_S3_bucket"))
    targets.alternatives = args.alt_cond_output_argnames
    for key, value in args.output_target.items():
        path = f"args.output_target.{key}"
        if not value and key.startswith("file://"):
            raise FieldError(path, "needs the key to deliver to")
        targets.primary[_name(key, path)] = _read_target(value, bucket, buckets, path)
    for key, value in args.secondary_output_target.items():
        path = f"args.secondary_output_target.{key}"
        values = value if isinstance(value, list) else [value]
        targets.secondary[_name(key, path)] = [
            _read_target(one, bucket, buckets, path) for one in values if one
        ]
    return targets


def _name(key: str, path: str) -> str:
    return file_key_path(key, (ROOT,), path) if key.startswith("file://") else key


def _read_target(given: Json, bucket: str, buckets: Mapping[str, str], path: str) -> Target:
    if isinstance(given, str) or not given:
        key = given or ""
        if key.startswith("s3://"):
            bucket, _, key = key.removeprefix("s3://").partition("/")
        return Target(object_place(bucket, key, buckets, path), path)
    value = convert(without_blanks(given), _TargetObject, path)
    if value.object_key and value.object_prefix:
        raise FieldError(path, "takes object_key or object_prefix, not both")
    if value.object_key and (value.unzip or value.object_key.endswith("/")):
        raise FieldError(path, "a folder or an unzipped archive needs object_prefix, not object_key")
    key = value.object_key or f"{(value.object_prefix or '').rstrip('/')}/"
    try:
        tags = dict(parse_qsl(value.tag, keep_blank_values=True, strict_parsing=True)) if value.tag else {}
    except ValueError:
        raise FieldError(f"{path}.tag", "must look like Key1=Value1&Key2=Value2") from None
    return Target(object_place(value.bucket_name or bucket, key, buckets, path), path, tags, value.unzip)


def _output(target: Target, path: str, name: str, source: str | None = None) -> TesOutput:
    file_name = name if target.place.endswith("/") else None
    return TesOutput(
        path, target.place, tags=target.tags, unzip=target.unzip, file_name=file_name, source=source
    )


def _secondary_by_suffix(target: Target, path: str, source: str | None) -> TesOutput:
    """Outside CWL, a secondary file is the primary's name plus the target's last suffix, if that exists."""
    suffix = os.path.splitext(target.place)[1]
    output = _output(
        target, path + suffix, os.path.basename(source or path) + suffix, source and source + suffix
    )
    output.optional = True
    return output


def path_outputs(targets: Targets) -> Iterator[tuple[TesOutput, Target]]:
    """The outputs that the file:// keys ask for, each with its target."""
    for path in dict.fromkeys([*targets.primary, *targets.secondary]):
        if path.startswith("/"):
            name = re.sub(rf"^{ROOT}/((shell|out)/)*", "", path)
            if primary := targets.primary.get(path):
                yield _output(primary, path, name), primary
            for target in targets.secondary.get(path, ()):
                yield (
                    _secondary_by_suffix(target, path, None) if primary else _output(target, path, name),
                    target,
                )


def named_outputs(targets: Targets, results: Mapping[str, WorkflowOutput]) -> list[TesOutput]:
    """The outputs that deliver a workflow's results. Raises ValueError.

    With no output_target at all, every file goes to the bucket under its own name.
    """
    wanted = {name: target for name, target in targets.primary.items() if not name.startswith("/")}
    if not targets.primary:
        wanted = {name: Target(targets.bucket, name) for name, result in results.items() if result.paths}
    outputs: list[TesOutput] = []
    for name, target in wanted.items():
        choices = [
            results[other] for other in (name, *targets.alternatives.get(name, ())) if other in results
        ]
        if not choices:
            raise ValueError(f"the workflow gave no value for {name}, which output_target names")
        outputs += _primaries(target, name, choices[0])
        outputs += _secondaries(targets, name, choices[0])
    sent: dict[tuple[str | None, ...], TesOutput] = {
        (one.source, one.url, one.file_name): one for one in outputs
    }
    return list(sent.values())


def _primaries(target: Target, name: str, result: WorkflowOutput) -> Iterator[TesOutput]:
    names = [os.path.basename(path) for path in result.paths]
    names_repeat = len(set(names)) < len(names)
    for position, (path, base) in enumerate(zip(result.paths, names, strict=True)):
        place = target.place
        if result.is_array:
            place = join(place, f"{position}/" if names_repeat else "")
        if os.path.isdir(path) and (result.is_array or target.field == name):
            place = join(place, f"{base}/")
        yield _output(Target(place, target.field, target.tags, target.unzip), name, base, path)


def _secondaries(targets: Targets, name: str, result: WorkflowOutput) -> Iterator[TesOutput]:
    unpaired = list(targets.secondary.get(name, ()))
    if result.secondary is None:
        if not result.is_array:
            yield from (_secondary_by_suffix(target, name, result.paths[0]) for target in unpaired)
        return
    for path in result.secondary:
        best = max(unpaired, key=lambda target: _shared_suffix(target.place, path), default=None)
        if best and _shared_suffix(best.place, path) >= _PAIRED_SUFFIX:
            unpaired.remove(best)
        else:
            prefixes = [target for target in unpaired if target.place.endswith("/")]
            best = prefixes[0] if prefixes else Target(targets.bucket, name)
        yield _output(best, name, os.path.basename(path), path)
    for target in unpaired:
        if not target.place.endswith("/"):
            raise ValueError(f"{target.field}: no secondary file of {name} ends as {target.place} does")


def _shared_suffix(one: str, other: str) -> int:
    return sum(takewhile(bool, map(str.__eq__, reversed(one), reversed(other))))
