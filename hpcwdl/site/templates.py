"""Rendering hpcwdl's Jinja templates, or a site's own that extend them."""

import shlex
import traceback
from functools import cache
from pathlib import Path

import jinja2

from hpcwdl.errors import BadInput

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the templates inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent / "templates"


def render(name: str, site_folder: str | None, /, **values: object) -> str:
    """The site's template of that name if it has one, else ours. Ours is always there as hpcwdl/NAME."""
    try:
        return _environment(site_folder).get_template(name).render(**values)
    except Exception as error:  # a template's expressions can raise anything
        raise _template_fault(name, error) from error


def compile_template(name: str, site_folder: str) -> None:
    """Raise BadInput if a site's template has a syntax error."""
    try:
        _environment(site_folder).get_template(name)
    except (jinja2.TemplateError, OSError, UnicodeError) as error:
        raise _template_fault(name, error) from error


@cache
def _environment(site_folder: str | None) -> jinja2.Environment:
    ours = jinja2.FileSystemLoader(SHIPPED)
    theirs = [jinja2.FileSystemLoader(site_folder, encoding="utf-8-sig")] if site_folder else []
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PrefixLoader({"hpcwdl": ours}), *theirs, ours]),
        undefined=jinja2.StrictUndefined,
        autoescape=jinja2.select_autoescape(["html.j2"]),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters["quote"] = lambda value: shlex.quote(str(value))
    return environment


def _template_fault(name: str, error: Exception) -> BadInput:
    # Jinja rewrites tracebacks so that a template's frames carry its own file and line.
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.endswith(".j2")]
    place = f"{frames[-1].filename}, line {frames[-1].lineno}" if frames else f"template {name}"
    if isinstance(error, jinja2.TemplateNotFound):
        return BadInput(f"{place}: there is no template {error.name!r}")
    if isinstance(error, RecursionError):
        return BadInput(f'{place}: the template extends itself; write {{% extends "hpcwdl/{name}" %}}')
    return BadInput(f"{place}: {getattr(error, 'message', None) or error}")
