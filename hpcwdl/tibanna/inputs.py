"""Where a job's input files come from, and their paths under /data1."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from hpcwdl.model import Json
from hpcwdl.paths import is_within
from hpcwdl.tes.places import declared_path, has_parent_step, locate
from hpcwdl.tes.task import TesInput
from hpcwdl.tibanna.schema import FieldError, Language, convert
from hpcwdl.transfer.urls import is_url
from hpcwdl.units import MIB

ROOT = "/data1"
INPUT = f"{ROOT}/input"
OUT = f"{ROOT}/out"
_DEEPEST_LIST = 3
# Commands written for Tibanna may do anything to their inputs. Larger ones are copied only at need.
_COPIED_BYTES = 16 * MIB


class _Entry(Struct):
    """One entry of `input_files` or `secondary_files`."""

    object_key: Json = None
    bucket_name: str | None = None
    profile: str | None = None
    rename: Json = None
    unzip: Literal["gz", "bz2"] | None = None
    mount: bool = False


def object_place(bucket: str, key: str, buckets: Mapping[str, str], path: str) -> str:
    """Where an object is: a path if the site maps its bucket to a folder, else an s3:// URL."""
    try:
        if "\0" in bucket + key:
            raise ValueError("has a NUL character")
        return locate(f"s3://{bucket.removeprefix('s3://').strip('/')}/{key.lstrip('/')}", buckets)
    except ValueError as error:
        raise FieldError(path, str(error)) from None


def file_key_path(key: str, folders: tuple[str, ...], path: str) -> str:
    """The declared path of a file:// key, which must be in one of `folders`. Raises FieldError."""
    try:
        declared = declared_path(key.removeprefix("file://"))
    except ValueError as error:
        raise FieldError(path, str(error)) from None
    if not any(is_within(declared, folder) for folder in folders):
        raise FieldError(path, f"must be under {' or '.join(folders)}")
    return declared


class InputLayout:
    """A job's input files, each with its source and its path in the container."""

    def __init__(self, language: Language, buckets: Mapping[str, str]) -> None:
        self.workdir = f"{ROOT}/{language}"
        self.inputs: dict[str, TesInput] = {}  # by declared path
        self.sources: list[tuple[str, TesInput]] = []  # each object, after the field that names it
        self.arguments: dict[str, Json] = {}  # the declared paths that each named input stands for
        self.rearranged = False  # some file is not simply an object under its own name
        self._buckets = buckets
        self._runs_command = language in ("shell", "snakemake")

    def add(self, section: str, key: str, value: Json) -> None:
        """Take one entry of input_files or secondary_files. Raises FieldError."""
        path = f"args.{section}.{key}"
        fields = value if isinstance(value, dict) else {"object_key": value}
        entry = convert({name: given for name, given in fields.items() if given}, _Entry, path)
        if not entry.object_key:
            return
        if entry.mount and (entry.rename or entry.unzip):
            raise FieldError(path, "mount cannot be used with rename or unzip")
        if key.startswith("file://"):
            if not isinstance(entry.object_key, str):
                raise FieldError(path, "a file:// key takes one object_key, not a list")
            self._add_object(
                entry, entry.object_key, file_key_path(key, (INPUT, OUT, self.workdir), path), path
            )
            return
        paths = self._add_nested(entry, entry.object_key, entry.rename, path, 0)
        if section == "input_files":
            self.arguments[key] = paths
        else:
            self.rearranged = True

    def _add_nested(self, entry: _Entry, keys: Json, names: Json, path: str, depth: int) -> Json:
        """Add an object_key or a nested list of them. Returns their declared paths in the same shape."""
        if names and (isinstance(names, list) != isinstance(keys, list) or _lengths_differ(names, keys)):
            raise FieldError(f"{path}.rename", "must have the same shape as object_key")
        if isinstance(keys, list) and depth < _DEEPEST_LIST:
            pairs = zip(keys, names or [None] * len(keys), strict=True)
            return [self._add_nested(entry, key, name, path, depth + 1) for key, name in pairs if key != ""]
        if not isinstance(keys, str) or not isinstance(names, str | None):
            raise FieldError(path, "object_key and rename must be text, or lists of text up to three deep")
        if names and (has_parent_step(names) or "\0" in names or not names.strip("/.")):
            raise FieldError(f"{path}.rename", f"{names!r} would not stay inside {INPUT}")
        return self._add_object(entry, str(keys), f"{INPUT}/{names}" if names else None, path, named=True)

    def _add_object(self, entry: _Entry, key: str, target: str | None, path: str, named: bool = False) -> str:
        bucket = entry.bucket_name
        if key.startswith("s3://"):
            bucket, _, key = key.removeprefix("s3://").partition("/")
        if not bucket:
            raise FieldError(path, "needs bucket_name and object_key, or an s3://BUCKET/KEY address")
        url = object_place(bucket, key, self._buckets, path)
        if not key.strip("/."):
            raise FieldError(path, f"object_key {key!r} names no object")
        self.rearranged |= bool(target or entry.unzip or is_url(url))
        mounted = f"{ROOT}/input-mounted-{bucket}"
        declared = declared_path(target or f"{mounted if entry.mount else INPUT}/{key}")
        if entry.unzip:
            declared = declared.removesuffix(f".{entry.unzip}")
        source = TesInput(declared, url, profile=entry.profile, unzip=entry.unzip, read_only=entry.mount)
        if not entry.mount and (self._runs_command or not named):
            source.writable_up_to = _COPIED_BYTES
        self.sources.append((path, source))
        if target or not entry.mount:
            self.put(source, path)
        if entry.mount and is_url(url):
            self.put(
                TesInput(declared_path(f"{mounted}/{key}"), url, profile=entry.profile, read_only=True), path
            )
        elif entry.mount:
            whole = object_place(bucket, "", self._buckets, path).rstrip("/")
            self.put(TesInput(mounted, whole, read_only=True), path)
        return declared

    def put(self, entry: TesInput, path: str) -> None:
        earlier = self.inputs.setdefault(entry.path, entry)
        if (earlier.url, earlier.unzip) != (entry.url, entry.unzip):
            raise FieldError(
                path, f"{earlier.url} and {entry.url} would both land at {entry.path}; rename one"
            )


def _lengths_differ(names: Json, keys: Json) -> bool:
    return isinstance(keys, list) and len(names) != len(keys)
