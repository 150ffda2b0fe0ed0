"""The settings in force: site files, Slurm's variables and options, each over those before it."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from hpcwdl.errors import BadInput, Problems
from hpcwdl.model import Json
from hpcwdl.site.settings import Overrides, Site
from hpcwdl.site.value_readers import read_name

SYSTEM_FILE = Path("/etc/hpcwdl/site.toml")
CHOICES = ("partition", "account", "qos", "reservation", "clusters")  # options that are variables too
_VARIABLES = {name: [f"SBATCH_{name.upper()}"] for name in CHOICES}
_VARIABLES["clusters"].insert(0, "SLURM_CLUSTERS")  # for sbatch, too, this one wins


class SettingsLayer(NamedTuple):
    """The settings from one source: a file, Slurm's variables or the options."""

    values: dict[str, Json]  # shaped like Site
    origin: Callable[[tuple[str, ...]], str]  # where one of its keys was set
    file: Path | None = None


def load_site(file: Path | None = None, overrides: Overrides | None = None) -> Site:
    """Raises BadInput, naming every fault in every file."""
    return merge_layers(read_layers(file, overrides))


def read_layers(file: Path | None = None, overrides: Overrides | None = None) -> list[SettingsLayer]:
    """The settings from each source, in the order in which they override each other. Raises BadInput."""
    problems = Problems()
    default_files = [path for path in _default_files() if file is None or path.absolute() != file.absolute()]
    layers = [_file_layer(path, problems) for path in default_files]
    layers.append(_variables_layer(problems))
    if file is not None:
        layers.append(_file_layer(file, problems))
    layers.append(_options_layer(overrides or Overrides(), problems))
    problems.raise_any()
    return layers


def merge_layers(layers: list[SettingsLayer]) -> Site:
    merged: dict[str, Json] = {}
    for layer in layers:
        merged = _merge(merged, layer.values)
    return msgspec.convert(merged, Site)


def origin_of(layers: list[SettingsLayer], key: tuple[str, ...]) -> str | None:
    """Where a key got the value in force; None if it is built in."""
    for layer in reversed(layers):
        table = layer.values
        for name in key[:-1]:
            table = table.get(name, {})
        if key[-1] in table:
            return layer.origin(key)
    return None


def _default_files() -> Iterator[Path]:
    if os.path.exists(SYSTEM_FILE):
        yield SYSTEM_FILE
    if named := os.environ.get("HPCWDL_SITE"):
        if not os.path.exists(named):
            raise BadInput(f"$HPCWDL_SITE names {named}, which does not exist; correct it or unset it")
        yield Path(named)
    config_home = os.environ.get("XDG_CONFIG_HOME", "")
    own = Path(
        config_home if os.path.isabs(config_home) else os.path.expanduser("~/.config"), "hpcwdl/site.toml"
    )
    if os.path.exists(own):
        yield own


def _file_layer(path: Path, problems: Problems) -> SettingsLayer:
    from hpcwdl.site.site_file import SiteFile

    site_file = SiteFile(path, problems)
    return SettingsLayer(site_file.values, site_file.place, path)


def _variables_layer(problems: Problems) -> SettingsLayer:
    def origin(key: tuple[str, ...]) -> str:
        return f"${variables[key[-1]]}"

    variables = {name: found for name in CHOICES if (found := next(filter(os.getenv, _VARIABLES[name]), ""))}
    given = {name: os.environ[variable] for name, variable in variables.items()}
    _check_names(given, origin, problems)
    return SettingsLayer({"defaults": given}, origin)


def _options_layer(overrides: Overrides, problems: Problems) -> SettingsLayer:
    def origin(key: tuple[str, ...]) -> str:
        return f"--{key[-1]}"

    given = msgspec.to_builtins(overrides)
    _check_names(given, origin, problems)
    if overrides.time is not None and not 0 < overrides.time < 2**63:
        problems.add("--time: must be more than 0, like 30m or 2h")
    if overrides.executor not in (None, "slurm", "local"):
        problems.add(f"--executor: {overrides.executor!r} is neither slurm nor local")
    values = {"overrides": given, "defaults": {name: given[name] for name in given if name != "executor"}}
    return SettingsLayer(values | ({"executor": overrides.executor} if overrides.executor else {}), origin)


def _check_names(
    given: dict[str, Json], origin: Callable[[tuple[str, ...]], str], problems: Problems
) -> None:
    for name in CHOICES:
        try:
            read_name(given.get(name, ""))
        except ValueError as error:
            problems.add(f"{origin((name,))}: {error}")


def _merge(earlier: Json, later: Json) -> Json:
    """Tables merge by key; any other value is replaced whole."""
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    # Order matters for partitions. The later file reorders those that it names; its new ones come last.
    renamed = iter(later)
    order = [next(renamed) if name in later else name for name in earlier | later]
    return {
        name: _merge(earlier.get(name), later[name]) if name in later else earlier[name] for name in order
    }
