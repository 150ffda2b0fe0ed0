"""miniwdl as a language library, with what it lacks. Its private names are used only in this package."""

import re
import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import ModuleType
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


class _Deferred(ModuleType):
    """Stands in for a library until something of it is used."""

    def __getattr__(self, name: str) -> Any:
        self.step_aside()
        return getattr(import_module(self.__name__), name)

    def step_aside(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


def _import_without_libraries() -> None:
    """Put off those that only a few of WDL's functions use. They are a sixth of an element's start-up."""
    deferred = {name: _Deferred(name) for name in ("regex", "shutil", "tempfile")}
    # While it is imported, miniwdl wants only these of `regex`, for one plain pattern.
    borrowed = {"Pattern": re.Pattern, "UNICODE": re.UNICODE, "compile": re.compile}
    vars(deferred["regex"]).update(borrowed)
    for name, library in deferred.items():
        sys.modules.setdefault(name, library)
    import_module("WDL.Expr")
    for name in borrowed:
        delattr(deferred["regex"], name)
    for library in deferred.values():
        library.step_aside()


# Only in our own jobs, which run with -I: a program that uses our API gets miniwdl as it is.
if sys.flags.isolated and "WDL" not in sys.modules:
    _defer_miniwdl()
    _import_without_libraries()

# miniwdl recurses once for each name in scope, and large workflows have thousands.
sys.setrecursionlimit(max(sys.getrecursionlimit(), 10_000))

from WDL import Error, Expr, Type, Value  # noqa: E402

__all__ = ["Error", "Expr", "Type", "Value"]
