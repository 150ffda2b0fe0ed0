import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from hpcwdl.errors import BadInput
from hpcwdl.readers import tables
from hpcwdl.readers.cells import Cell, as_float
from hpcwdl.readers.odd_rows import cell_fault
from hpcwdl.readers.tables import match_columns, read_table

KNOWN = ("sample", "depth")
ROWS = [{"sample": "007", "depth": "3"}, {"sample": "é b"}]


@pytest.fixture
def table(tmp_path):
    def table(text, name="t.csv", known=KNOWN, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_table(tmp_path / name, known)

    return table


def rows(table):
    return [row for _, row in table]


FORMS = {
    "commas": "sample,depth\n007,3\né b,\n",
    "tabs": "sample\tdepth\n007\t3\né b\t",
    "semicolons and CRLF": "sample;depth\r\n007;3\r\né b;\r\n",
    "CR": "sample,depth\r007,3\ré b,\r",
    "sep line": "sep=:\nsample:depth\n007:3\né b:\n",
    "title": "Plate 7,\n,\nsample,depth\n007,3\né b,\n",
    "title with a comma": "Plate 7, May\n\nsample;depth\n007;3\né b;\n",
    "empty rows and columns": "\n,sample,depth,,\n,,,,\n,007,3,,\n\n,é b,,,\n , ,\n",
    "row numbers": ",sample,depth\n0,007,3\n1,é b,\n",
    "comments": "# by hand, in May\nsample,depth\n#first lane\n007,3\n# one, two, three\né b,\n",
    "header after #": "## version 2\n#sample\tdepth\n007\t3\né b\n",
    "padding": 'sample , depth\n 007\u00a0, "3"\né b  ,  \n',
    "Markdown fence": "```csv\nsample,depth\n007,3\né b,\n```\n",
    "Markdown table": "| sample | depth |\n|:---|---:|\n| 007 | 3 |\n| é b | |\n",
    "zeros kept for Excel": 'sample,depth\n="007",3\n"=""é b""",\n',
    "short row": "sample,depth\n007,3\né b\n",
    "two files joined": "sample,depth\n007,3\nsample,depth\né b,\n",
}


@pytest.mark.parametrize("known", [KNOWN, ()])
@pytest.mark.parametrize("form", FORMS)
def test_forms_of_one_table(table, form, known):
    read = table(FORMS[form], known=known)
    assert read.columns == ["sample", "depth"]
    assert rows(read) == rows(read) == ROWS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings(table, encoding):
    assert rows(table(FORMS["title"], encoding=encoding)) == ROWS


def test_known_names_find_the_header_below_a_block_of_settings(table):
    read = table("[Header],\nOperator,Kim\nDate,May\n[Data],\nSAMPLE,Depth\na,1\n")
    assert list(read) == [(6, {"SAMPLE": "a", "Depth": "1"})]


def test_a_title_that_is_a_known_name_is_still_a_title(table):
    assert rows(table("Sample\nsample,note\na,b\n")) == [{"sample": "a", "note": "b"}]


def test_one_column(table):
    assert rows(table("sample\na;b\n# note\nc\n")) == [{"sample": "a;b"}, {"sample": "c"}]


def test_rows_have_the_line_on_which_they_start(table):
    assert [line for line, _ in table('sample,depth\n"a\n#b",1\n\nc,2\n')] == [2, 5]


def test_semicolon_tables_have_decimal_commas_and_doubtful_points(table):
    first, second = rows(table("sample;depth\na;1,5\nb;1.500\n"))
    assert as_float(first["depth"]) == 1.5
    with pytest.raises(ValueError, match="thousands or decimals"):
        as_float(second["depth"])


@pytest.mark.parametrize(("sure", "doubtful"), [("0,25", "1,125"), ("0.25", "1.125")])
def test_a_column_s_other_numbers_settle_its_decimal_mark(table, sure, doubtful):
    first, _ = rows(table(f"sample;depth;other\na;{doubtful};{doubtful}\nb;{sure};1\n"))
    assert as_float(first["depth"]) == 1.125
    with pytest.raises(ValueError, match="thousands or decimals"):
        as_float(first["other"])


def test_dsub_headers_pass_through(table):
    read = table("--env SAMPLE\t--input BAM\nsample\t/a.bam\n", "tasks.tsv")
    assert rows(read) == [{"--env SAMPLE": "sample", "--input BAM": "/a.bam"}]


def test_a_quoted_hash_is_data(table):
    assert rows(table('sample,depth\n"#3",1\n')) == [{"sample": "#3", "depth": "1"}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sample,depth\na,1,5\nb,2\nc,2,5\n", r"(?s)line 2: '5' is under no name.*line 4"),
        ("sample,,depth\na,x,1\n", "line 2: 'x' is under no name; name column 2"),
        ("sample,sample\na,b\n", "line 1: two columns are named 'sample'"),
        ('sample,depth\na,1\n"b,2\nc,3\n', "line 3: a quote opens here"),
        ('sample,depth\n"a"b,1\n', "line 2: text follows a closing quote"),
        ("sample,depth\n#3,1\n", "line 2: starts with # but looks like a row"),
        ("\n\n", "is empty"),
        ('{"sample": 1}\n{"sample": }\n', "line 2, column 12: is not valid JSON"),
        ('{"sample": 1}\n[2]\n', "line 2: is not an object"),
        ('[{"sample": 1},\n {"sample" 2}]', "line 2, column"),
        ('[{"sample": 1}, 2]', "row 2: is not an object"),
        ("PK\x03\x04 cut short", "cannot be read as a spreadsheet"),
    ],
)
def test_faults_give_their_place(table, text, message):
    with pytest.raises(BadInput, match=message):
        rows(table(text))


def test_rows_have_a_limit(table, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    assert len(rows(table("sample\na\nb\n"))) == 2
    with pytest.raises(BadInput, match="limit of 2 rows"):
        rows(table("sample\na\nb\nc\n"))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.json", '[{"sample": "a", "depth": null},\n {"depth": [1]}]'),
        ("t.jsonl", '{"sample": "a"}\r\n\r\n{"depth": [1]}'),
        ("t.json", '{"sample": "a"}\n{"depth": [1]}\n'),
    ],
)
def test_json_rows_keep_their_types(table, name, text):
    read = table(text, name)
    assert read.columns == ["sample", "depth"]
    assert rows(read) == [{"sample": "a"}, {"depth": [1]}]
    assert type(rows(read)[0]["sample"]) is str


def test_yaml_rows(table):
    assert rows(table("- {sample: 007, depth: 3}\n- sample: é b\n", "t.yaml")) == ROWS


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, lines in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for line in lines:
            sheet.append(line)
    book.save(path)
    return read_table(path, KNOWN)


def test_spreadsheet_cells_read_as_they_show(tmp_path):
    values = [7.0, 0.25, "007", True, datetime.date(2024, 2, 1), datetime.datetime(2024, 2, 1, 9, 30)]
    data = [[], [None, "Plate 7"], [None, "sample", "depth"], *([None, "s", value] for value in values)]
    read = workbook(tmp_path / "t.xlsx", notes=[["Read me"], ["first"]], hidden=data, data=data)
    assert [row["depth"] for row in rows(read)] == [
        "7",
        "0.25",
        "007",
        "true",
        "2024-02-01",
        "2024-02-01T09:30:00",
    ]
    number, first = next(iter(read))
    assert (read.unit, number, type(first["depth"])) == ("row", 4, Cell)


def test_a_cell_merged_down_a_column_counts_for_each_of_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for line in ([], [None, "sample", "depth"], [None, "a", 30], [None, "b"], [None, "c"]):
        book.active.append(line)
    book.active.merge_cells("C3:C4")
    book.save(tmp_path / "t.xlsx")
    assert [row.get("depth") for row in rows(read_table(tmp_path / "t.xlsx"))] == ["30", "30", None]


def test_two_sheets_of_samples_are_refused(tmp_path):
    with pytest.raises(BadInput, match="sheets 'may' and 'june'"):
        workbook(tmp_path / "t.xlsx", may=[["sample"], ["a"]], june=[["sample"], ["b"]])


CELLS = st.text("ab1,;|\t\n\"' é", min_size=1, max_size=5).filter(
    lambda text: text == text.strip() and not cell_fault(text)
)


@given(st.lists(st.tuples(CELLS, CELLS), max_size=4), st.sampled_from(",;\t"))
def test_what_a_csv_writer_writes_reads_back(tmp_path_factory, pairs, separator):
    broken = [cell for pair in pairs for cell in pair if "\n" in cell]  # some look like stray quotes
    assume(not any(cell[0] == separator or separator == "\t" in cell for cell in broken))
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([KNOWN, *pairs])
    path = tmp_path_factory.getbasetemp() / "written.txt"
    path.write_bytes(text.getvalue().encode())
    assert rows(read_table(path, KNOWN)) == [dict(zip(KNOWN, pair, strict=True)) for pair in pairs]


def test_columns_match_whatever_their_case_and_spacing():
    match = match_columns(["Sample Name", "READ-1", "notes"], ["sample_name", "read1", "depth"])
    assert (match.matched, match.unused, match.problems) == (
        {"Sample Name": "sample_name", "READ-1": "read1"},
        ["notes"],
        [],
    )


@pytest.mark.parametrize(
    ("columns", "known", "problem"),
    [
        (["smaple"], ["sample"], "misspelling of 'sample'"),
        (["nmae"], ["name"], "misspelling of 'name'"),
        (["sample", "Sample"], ["sample"], "both give 'sample'"),
        (["REF"], ["ref", "Ref"], "could be 'ref' or 'Ref'"),
    ],
)
def test_doubtful_columns(columns, known, problem):
    [found] = match_columns(columns, known).problems
    assert problem in found


def test_a_column_like_one_that_is_there_is_only_unused():
    assert match_columns(["sample", "sample2"], ["sample"]).unused == ["sample2"]


def test_a_fence_is_never_the_header(table):
    assert rows(table("```\nname\na\n```", known=())) == [{"name": "a"}]


def test_an_unwanted_column_may_repeat(table):
    assert rows(table("sample,note,note\na,1,2\n")) == [{"sample": "a", "note": "1", "note ": "2"}]


def test_dsub_may_repeat_a_bare_flag(table):
    assert rows(table("--input\t--input\na\tb\n", "t.tsv", known=())) == [{"--input": "a", "--input ": "b"}]
