"""The manual's examples, names and links, checked against the product.

That every option, site key and Python name is documented is checked with the tests of those parts.
"""

import json
import re
import shlex
from itertools import takewhile

import jsonschema
import pytest
import typer
from support.manual import PAGES, ROOT, blocks, code_spans, page_name, prose, without_code_spans

import hpcwdl
from hpcwdl.cli.main import app
from hpcwdl.errors import ErrorType
from hpcwdl.site.loading import load_site
from hpcwdl.site.settings import Site
from hpcwdl.site_commands.show import list_settings

CLI = typer.main.get_command(app)
COMMAND_LINE = re.compile(r"(?:^ *|[$&|;] |\(|bin/|^srun .*? )hpcwdl +(\w.*)", re.MULTILINE)
SHELL_OPERATORS = {"|", "||", "&&", ";", ">", ">>", "&", ")"}
each_page = pytest.mark.parametrize("page", PAGES, ids=page_name)


def each_block(*languages, keep=lambda text: True):
    found = [
        pytest.param(block.text, id=f"{page_name(page)}:{len(block.before.splitlines()) + 1}")
        for page in PAGES
        for block in blocks(page, *languages)
        if keep(block.text)
    ]
    assert found, f"the manual has no block of {languages}"
    return pytest.mark.parametrize("text", found)


@pytest.fixture(autouse=True)
def _no_own_settings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    monkeypatch.delenv("HPCWDL_SITE", raising=False)


@each_block("wdl", keep=lambda text: text.startswith("version"))
def test_whole_wdl_documents_are_sound(text, tmp_path):
    (tmp_path / "example.wdl").write_text(text)
    assert hpcwdl.check(tmp_path / "example.wdl").startswith("WDL")


@each_block("yaml")
def test_batches_are_sound(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    assert "TES" in hpcwdl.check(tmp_path / "example.yaml")


@each_block("toml")
def test_site_files_load_and_change_something(text, tmp_path):
    (tmp_path / "site.toml").write_text(text)
    assert load_site(tmp_path / "site.toml") != load_site(None)


@each_block("json")
def test_json_loads_and_an_error_json_fits_the_schema(text):
    if "reason" in (document := json.loads(text)):
        jsonschema.validate(document, json.loads((ROOT / "docs/error.schema.json").read_text()))


def subcommand(words):
    """The command that the first words name, and the words after those."""
    command = CLI
    while hasattr(command, "commands") and words and not words[0].startswith("-"):
        assert words[0] in command.commands, f"there is no command {words[0]}"
        command, words = command.commands[words[0]], words[1:]
    return command, words


def options_of(command):
    return {name for parameter in command.params for name in parameter.opts if name[0] == "-"} | {"--help"}


def typed_commands(page):
    """The arguments of each hpcwdl in the page's shell blocks."""
    for block in blocks(page, "sh", "bash", "console"):
        for arguments in COMMAND_LINE.findall(block.text.replace("\\\n", " ")):
            words = shlex.shlex(arguments, posix=True, punctuation_chars=True)
            words.whitespace_split = True
            yield list(takewhile(lambda word: word not in SHELL_OPERATORS, words))


@each_page
def test_command_lines_parse(page):
    for words in typed_commands(page):
        command, arguments = subcommand(words)
        _, left_over, _ = command.make_parser(typer.Context(command)).parse_args(arguments)
        assert left_over == [], words


@each_page
def test_commands_in_sentences_have_those_options(page):
    for span in code_spans(prose(page)):
        first, *rest = span.split() or [""]
        if first == "hpcwdl" or (first in CLI.commands and " --" in span):
            command, arguments = subcommand(rest if first == "hpcwdl" else [first, *rest])
            assert {word for word in arguments if word.startswith("-")} <= options_of(command), span


@each_page
def test_site_keys_in_sentences_exist(page):
    keys = {".".join(key) for key, _ in list_settings(Site())} | {"containers.images"}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    named = (
        re.fullmatch(rf"((?:{sections})\.(?!py\b)\w+)(?: = .*)?", span) for span in code_spans(prose(page))
    )
    assert {match[1] for match in named if match} <= keys


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code_spans(prose(page)))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    linked = {ROOT / path for path, _ in links(ROOT / "README.md")}
    assert set(ROOT.glob("docs/*.md")) <= linked


def first_column(page):
    return code_spans(" ".join(re.findall(r"(?m)^\| (`.*?) \|", prose(ROOT / page))))


def test_every_cause_of_failure_is_explained():
    assert {each.value for each in ErrorType} <= set(first_column("docs/failures.md"))


def test_the_stuck_page_quotes_messages_that_exist():
    source = "".join(file.read_text() for file in ROOT.glob("hpcwdl/**/*.py"))
    _, *quoted = first_column("docs/stuck.md")
    assert quoted and [phrase for phrase in quoted if phrase not in source] == []


def test_the_options_before_a_command_are_documented():
    documented = " ".join(code_spans(prose(ROOT / "docs/commands.md"))).split()
    assert options_of(CLI) <= set(documented)
