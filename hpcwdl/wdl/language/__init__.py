"""miniwdl as a language library, with what it lacks. Its private names are used only in this package."""

import sys
from importlib.util import find_spec, module_from_spec
from typing import Any

_FOR_EVALUATING = ("Env", "Error", "Expr", "StdLib", "Type", "Value")


def _defer(package_name: str, submodules: tuple[str, ...] = (), **attributes: object) -> None:
    """Put off a package's `__init__` until more is wanted of it than these."""
    spec = find_spec(package_name)
    assert spec and spec.loader
    package, loader = module_from_spec(spec), spec.loader

    def complete(name: str) -> Any:
        if name in submodules:
            raise AttributeError(name)  # `from WDL import Expr` then imports just that module
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    vars(package).update(attributes, __getattr__=complete)
    sys.modules[package_name] = package


# miniwdl's parser and asyncio would double the start-up of every array element, and few commands need regex.
# Only in our own jobs, which run with -I: a program that uses our API gets these packages as they are.
if sys.flags.isolated and not {"WDL", "regex"} & sys.modules.keys():
    _defer("WDL", _FOR_EVALUATING, Any=Any)  # WDL.Expr takes `Any` from its package
    _defer("regex")

# miniwdl recurses once for each name in scope, and large workflows have thousands.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))

from WDL import Error, Expr, Type, Value  # noqa: E402

__all__ = ["Error", "Expr", "Type", "Value"]
