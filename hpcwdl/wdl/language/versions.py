"""What differs between the versions of WDL."""

from msgspec import Struct

VERSIONS = ("draft-2", "1.0", "1.1", "1.2", "1.3")
_OTHER_NAMES = {"draft-3": "1.0", "development-1.1": "1.1", "development": "1.2"}
EARLY_TASK = "`task` in requirements and hints"

# What each version adds, in the words of the error for a document that is too old to use it.
_ADDED = {
    "1.0": ["struct", "alias"],
    "1.1": [
        *("min()", "max()", "quote()", "squote()", "keys()", "as_map()", "as_pairs()", "collect_by_key()"),
        *("a struct literal", "a call's input without `=`"),
    ],
    "1.2": [
        *("Directory", "env", "hints", "requirements", "**", "a multi-line string", "the `task` variable"),
        *("find()", "matches()", "join_paths()", "contains()", "contains_key()", "chunk()", "values()"),
        *("length() of a Map or a String", "keys() of a struct", "select_first() with a default"),
        *("a header in read_tsv()", "a header in write_tsv()", "write_tsv() of structs"),
        *("size() of a Map, a Pair or a struct", "a call without `input:`"),
    ],
    "1.3": ["enum", "split()", "value()", "an else section", EARLY_TASK],
}
SINCE = {feature: version for version, features in _ADDED.items() for feature in features}


class Dialect(Struct, frozen=True):
    """The rules of one version."""

    version: str
    # It is read as Cromwell reads it: optional values pass for required ones, more types convert to each
    # other, a Float in text has only the digits that it needs, and files lose their last empty lines.
    lenient: bool
    placeholder_marks: str  # what may come before the { of a placeholder in a string or a { } command
    heredoc_marks: str  # the same in a <<< >>> command
    multi_line_marks: str  # and in a <<< >>> string
    names_outputs: bool  # a workflow's output may be `call.name` or `call.*`, and `output {}` gives them all
    paths_beside_document: bool  # a task's relative path may name a file beside its document
    paths_must_exist: bool  # a missing File is an error, and a missing File? is None, wherever it is declared

    def has(self, feature: str) -> bool:
        return feature not in SINCE or VERSIONS.index(self.version) >= VERSIONS.index(SINCE[feature])

    def lacks(self, feature: str) -> str:
        """The error for a document that uses it."""
        return f"{feature} needs WDL {SINCE[feature]}, but this document is {self.version}"


def _dialect(version: str) -> Dialect:
    is_draft, is_from_1_3 = version == "draft-2", VERSIONS.index(version) >= VERSIONS.index("1.3")
    return Dialect(
        version,
        lenient=is_draft or version == "1.0",
        placeholder_marks="$" if is_draft else "~$",
        heredoc_marks="$" if is_draft else "~",
        multi_line_marks="~$" if is_from_1_3 else "~",
        names_outputs=is_draft,
        paths_beside_document=VERSIONS.index(version) >= VERSIONS.index("1.2"),
        paths_must_exist=is_from_1_3,
    )


DIALECTS = {name: _dialect(_OTHER_NAMES.get(name, name)) for name in (*VERSIONS, *_OTHER_NAMES)}
