"""The types that the functions of the standard library take and give."""

from typing import NamedTuple

from hpcwdl.wdl.language.types import (
    ANY,
    BOOLEAN,
    DIRECTORY,
    FILE,
    FLOAT,
    INT,
    MAPPINGS,
    OBJECT,
    ONE_OR_MANY,
    PRIMITIVES,
    STRING,
    TEXTS,
    Kind,
    Type,
    array_of,
    coerces,
    is_read_as_pairs,
    map_of,
    pair_of,
    pairs_of,
)

OUTPUTS_ONLY = ("stdout", "stderr", "glob")
# Each stands for one type throughout a call. The last three also say what that type must be.
X, Y, _STRUCT, _ENUM, _WITH_PATHS = (
    Type(Kind.ANY, name=name) for name in ("X", "Y", "a struct", "an enum", "a value with files")
)
_ENUM_VALUE = Type(Kind.ANY, name="its value")
_TEXTS, _ROWS = array_of(STRING), array_of(array_of(STRING))
_RECORD = map_of(STRING, STRING)
_XS, _YS, _PAIRS = array_of(X), array_of(Y), array_of(pair_of(X, Y))
_SOME_XS, _SOME_FILE = array_of(X.with_optional()), FILE.with_optional()


class Signature(NamedTuple):
    """One form of a function. `feature` is its name in versions.py, if it came later than the function."""

    parameters: list[Type]
    result: Type
    feature: str = ""
    only_lenient: bool = False

    def __str__(self) -> str:
        return f"({', '.join(map(_shown, self.parameters))})"


_S = Signature
_SIZED = [_SOME_FILE, array_of(_SOME_FILE), array_of(array_of(_SOME_FILE))]
SIGNATURES: dict[str, list[Signature]] = {
    **{name: [_S([FLOAT], INT)] for name in ("floor", "ceil", "round")},
    **{name: [_S([INT, INT], INT), _S([FLOAT, FLOAT], FLOAT)] for name in ("min", "max")},
    "sub": [_S([STRING, STRING, STRING], STRING)],
    "find": [_S([STRING, STRING], STRING.with_optional())],
    "matches": [_S([STRING, STRING], BOOLEAN)],
    "split": [_S([STRING, STRING], _TEXTS)],
    "basename": [_S([STRING], STRING), _S([STRING, STRING.with_optional()], STRING)],
    "join_paths": [_S([_TEXTS], STRING), _S([DIRECTORY, STRING], STRING), _S([DIRECTORY, _TEXTS], STRING)],
    "sep": [_S([STRING, _TEXTS], STRING)],
    **{name: [_S([STRING, _TEXTS], _TEXTS)] for name in ("prefix", "suffix")},
    **{name: [_S([_TEXTS], _TEXTS)] for name in ("quote", "squote")},
    "defined": [_S([ANY], BOOLEAN)],
    "length": [
        _S([_XS], INT),
        *(_S([each], INT, "length() of a Map or a String") for each in (map_of(X, Y), STRING)),
    ],
    "range": [_S([INT], array_of(INT))],
    "select_first": [_S([_SOME_XS], X), _S([_SOME_XS, X], X, "select_first() with a default")],
    "select_all": [_S([_SOME_XS], _XS)],
    "flatten": [_S([array_of(_XS)], _XS)],
    "transpose": [_S([array_of(_XS)], array_of(_XS))],
    **{name: [_S([_XS, _YS], _PAIRS)] for name in ("zip", "cross")},
    "unzip": [_S([_PAIRS], pair_of(_XS, _YS))],
    "chunk": [_S([_XS, INT], array_of(_XS))],
    "contains": [_S([_XS, X], BOOLEAN)],
    "keys": [_S([map_of(X, Y)], _XS), _S([_STRUCT], _TEXTS, "keys() of a struct")],
    "values": [_S([map_of(X, Y)], _YS)],
    "as_pairs": [_S([map_of(X, Y)], _PAIRS)],
    "as_map": [_S([_PAIRS], map_of(X, Y))],
    "collect_by_key": [_S([_PAIRS], map_of(X, _YS))],
    "contains_key": [
        *(_S([owner, _TEXTS], BOOLEAN) for owner in (map_of(STRING, Y), _STRUCT)),
        _S([map_of(X, Y), X], BOOLEAN),
        _S([_STRUCT, STRING], BOOLEAN),
    ],
    "value": [_S([_ENUM], _ENUM_VALUE)],
    **{name: [_S([], FILE)] for name in ("stdout", "stderr")},
    "glob": [_S([STRING], array_of(FILE))],
    "size": [
        _S([subject, *unit], FLOAT, "size() of a Map, a Pair or a struct" * (subject is _WITH_PATHS))
        for subject in (*_SIZED, _WITH_PATHS)
        for unit in ([], [STRING])
    ],
    "read_string": [_S([FILE], STRING)],
    "read_int": [_S([FILE], INT)],
    "read_float": [_S([FILE], FLOAT)],
    "read_boolean": [_S([FILE], BOOLEAN)],
    "read_json": [_S([FILE], ANY)],
    "read_lines": [_S([FILE], _TEXTS)],
    "read_tsv": [
        _S([FILE], _ROWS),
        *(
            _S([FILE, BOOLEAN, *names], array_of(_RECORD), "a header in read_tsv()")
            for names in ([], [_TEXTS])
        ),
    ],
    **{name: [_S([FILE], _RECORD)] for name in ("read_map", "read_object")},
    "read_objects": [_S([FILE], array_of(_RECORD))],
    "write_lines": [_S([_TEXTS], FILE)],
    "write_tsv": [
        _S([_ROWS], FILE),
        _S([_ROWS, BOOLEAN, _TEXTS], FILE, "a header in write_tsv()"),
        *(
            _S([array_of(_STRUCT), *header], FILE, "write_tsv() of structs")
            for header in ([], [BOOLEAN], [BOOLEAN, _TEXTS])
        ),
        _S([array_of(OBJECT)], FILE, only_lenient=True),
    ],
    "write_map": [_S([map_of(X, Y)], FILE), _S([OBJECT], FILE)],
    "write_object": [_S([OBJECT], FILE)],
    "write_objects": [_S([array_of(OBJECT)], FILE)],
    "write_json": [_S([ANY], FILE)],
}


class SignatureMatch:
    """Tries one signature on the types of a call's arguments, and learns what X and Y stand for."""

    def __init__(self, function: str, lenient: bool) -> None:
        self._takes_one_for_many = function in ("sep", "write_lines")
        self._lenient = lenient
        self._bound: dict[str, Type] = {}

    def takes(self, parameter: Type, given: Type) -> bool:
        if parameter.kind is Kind.ANY:
            return self._binds(parameter, given)
        if parameter is _TEXTS and given.kind is Kind.ARRAY and given.item.kind is Kind.ARRAY:
            return False
        if parameter is _TEXTS and given.kind in PRIMITIVES and not self._takes_one_for_many:
            return False
        if not _has_variables(parameter):
            return coerces(given, parameter, self._lenient)
        if given.optional and not self._lenient:
            return False
        if given.kind is Kind.ANY:
            return True
        if self._lenient and is_read_as_pairs(given, parameter):
            given = pairs_of(given)
        alike = given.kind is parameter.kind or (given.kind in MAPPINGS and parameter.kind is Kind.MAP)
        return alike and all(map(self.takes, parameter.parameters, given.parameters))

    def _binds(self, variable: Type, given: Type) -> bool:
        if variable is _ENUM and given.kind is Kind.ENUM:
            self._bound[_ENUM_VALUE.name] = given.known["value"]
        elif variable is _STRUCT or variable is _ENUM:
            return variable is _STRUCT and given.kind is Kind.STRUCT and not given.optional
        elif variable is _WITH_PATHS:
            return given.holds_paths
        if variable.name in self._bound:
            return coerces(given, self._bound[variable.name], self._lenient)
        if variable.name:
            self._bound[variable.name] = given.with_optional(given.optional and not variable.optional)
        return not (variable is _ENUM and given.optional)

    def result(self, wdl_type: Type) -> Type:
        """With what each variable stands for."""
        if wdl_type.kind is Kind.ANY:
            return self._bound.get(wdl_type.name, ANY)
        return _rebuilt(wdl_type, list(map(self.result, wdl_type.parameters)))

    def taken(self, parameter: Type) -> Type:
        """What an argument is converted to. The functions see to None themselves, and to making text."""
        if parameter.kind is Kind.ANY:
            bound = self.result(parameter)
            return ANY if bound is ONE_OR_MANY else bound.with_optional()
        if parameter.kind in TEXTS:
            return ANY
        return _rebuilt(parameter, list(map(self.taken, parameter.parameters))).with_optional()


def _rebuilt(wdl_type: Type, parameters: list[Type]) -> Type:
    if wdl_type.kind is Kind.ARRAY:
        return array_of(parameters[0])
    if wdl_type.kind in (Kind.MAP, Kind.PAIR):
        return (map_of if wdl_type.kind is Kind.MAP else pair_of)(*parameters)
    return wdl_type


def _has_variables(wdl_type: Type) -> bool:
    return bool(wdl_type.name) or any(map(_has_variables, wdl_type.parameters))


def _shown(wdl_type: Type) -> str:
    if wdl_type.kind is Kind.ANY:
        return (wdl_type.name or "any value") + "?" * wdl_type.optional
    if wdl_type.kind in (Kind.ARRAY, Kind.MAP, Kind.PAIR):
        return f"{wdl_type.kind.value}[{','.join(map(_shown, wdl_type.parameters))}]"
    return str(wdl_type)
