"""`hpcwdl site show`: the settings in force, and where a request would go."""

from collections.abc import Iterator
from pathlib import Path

from msgspec import inspect

from hpcwdl.model import Json, Request
from hpcwdl.site.admission import add_slurm_answers, open_cluster, uses_slurm
from hpcwdl.site.loading import load_site, merge_layers, origin_of, read_layers
from hpcwdl.site.placement import Placer
from hpcwdl.site.sbatch_check import SbatchCheck
from hpcwdl.site.settings import NOT_IN_FILES, Overrides, Site
from hpcwdl.site.site_file import Key, show_key, show_value, without_none

_ALIGNED_WIDTH = 48


def show_settings(file: Path | None = None, overrides: Overrides | None = None) -> list[str]:
    """A line of TOML for each setting, with its origin as a comment."""
    layers = read_layers(file, overrides)
    files = ", ".join(str(layer.file) for layer in layers if layer.file)
    lines = [f"# Site files, the weakest first: {files}" if files else "# No site file was found."]
    for key, value in list_settings(merge_layers(layers)):
        if value is None:
            lines.append(f"# {show_key(key)} is not set")
        else:
            setting = f"{show_key(key)} = {value}"
            lines.append(f"{setting:{_ALIGNED_WIDTH}}  # {origin_of(layers, key) or 'built in'}")
    return lines


def explain_request(
    request: Request, file: Path | None = None, overrides: Overrides | None = None
) -> list[str]:
    """Where the request would go on the live cluster, and why."""
    site, cluster, scheduler = open_cluster(load_site(file, overrides))
    sbatch = SbatchCheck(site, scheduler)
    if uses_slurm(site):
        site, _ = add_slurm_answers(site, cluster, sbatch, [request])
    return Placer(site, cluster, sbatch).explain(request)


def list_settings(site: Site) -> Iterator[tuple[Key, str | None]]:
    """Each key with its value in TOML, or None if it has none. A named table lists only what it sets."""
    return _entries(site, inspect.type_info(Site), ())


def _entries(value: Json, kind: inspect.Type, key: Key) -> Iterator[tuple[Key, str | None]]:
    if isinstance(kind, inspect.StructType):
        named = len(key) > 1
        fields = [
            field
            for field in kind.fields
            if field.name not in NOT_IN_FILES
            and (not named or getattr(value, field.name) not in (None, "", [], {}))
        ]
        for field in fields:
            yield from _entries(getattr(value, field.name), without_none(field.type), (*key, field.name))
        if not fields:
            yield key, "{}"
    elif isinstance(kind, inspect.DictType) and value:
        for name, item in value.items():
            yield from _entries(item, kind.value_type, (*key, name))
    else:
        unit = (kind.extra or {})["unit"] if isinstance(kind, inspect.Metadata) else None
        yield key, None if value is None else show_value(value, unit)
