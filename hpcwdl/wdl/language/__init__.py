"""miniwdl as a language library, with what it lacks. Its private names are used only in this package."""

import sys
from importlib.util import find_spec, module_from_spec
from typing import Any

_FOR_EVALUATING = ("Env", "Error", "Expr", "StdLib", "Type", "Value")


def _defer_miniwdl() -> None:
    """Put off miniwdl's `__init__` until more is wanted of it than evaluating expressions.

    It pulls in the parser and asyncio, which would double the start-up of every array element.
    """
    spec = find_spec("WDL")
    assert spec and spec.loader
    package, loader = module_from_spec(spec), spec.loader

    def complete(name: str) -> Any:
        if name in _FOR_EVALUATING:
            raise AttributeError(name)  # `from WDL import Expr` then imports just that module
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    vars(package).update(__getattr__=complete, Any=Any)  # WDL.Expr takes `Any` from its package
    sys.modules["WDL"] = package


# Only in our own jobs, which run with -I: a program that uses our API gets miniwdl as it is.
if sys.flags.isolated and "WDL" not in sys.modules:
    _defer_miniwdl()

# miniwdl recurses once for each name in scope, and large workflows have thousands.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))

from WDL import Error, Expr, Type, Value  # noqa: E402

__all__ = ["Error", "Expr", "Type", "Value"]
