"""Sheets that could be misread: each is read right, or refused with its line."""

import zipfile

import openpyxl
import pytest

from hpcwdl.errors import BadInput
from hpcwdl.readers import grid, tables
from hpcwdl.readers.cells import as_float, as_int
from hpcwdl.readers.number_formats import formatter
from hpcwdl.readers.tables import read_table

KNOWN = ("sample", "tumor", "normal", "depth")
FILLER = "".join(f"s{n},t{n}\n" for n in range(300))


def read(path, notices=None):
    """Each row as its used cells, joined."""
    table = read_table(path, KNOWN)
    rows = table.rows(KNOWN, (notices if notices is not None else []).append)
    return ["/".join(row.get(name, "-") for name in KNOWN) for _, row in rows]


@pytest.fixture
def sheet(tmp_path):
    def sheet(text):
        (tmp_path / "t.txt").write_bytes(text.encode())
        return tmp_path / "t.txt"

    return sheet


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sample,tumor\nA,tA\nsample,tumor,depth\nB,tB,30\n", ["A/tA/-/-", "B/tB/-/30"]),
        ("sample,tumor,depth\nA,tA,30\nsample,tumor\nB,tB\n", ["A/tA/-/30", "B/tB/-/-"]),
        ("sample,tumor,normal\nA,tA,nA\nNormal,Sample,Tumor\nnB,B,tB\n", ["A/tA/nA/-", "B/tB/nB/-"]),
        ('\ufeffsample,tumor\r\nA,tA\r\n\ufeff"sample","tumor"\r\nB,tB\r\n', ["A/tA/-/-", "B/tB/-/-"]),
        ("sep=;\nsample;tumor\nA;tA\nsep=;\nsample;tumor\nB;tB\n", ["A/tA/-/-", "B/tB/-/-"]),
        (",sample,tumor\n0,A,tA\nsample,tumor\nB,tB\n", ["A/tA/-/-", "B/tB/-/-"]),
        ('sample\tnotes\nA\tx\nB\t"\nC\t"\nD\tok\n', ["A/-/-/-", "B/-/-/-", "C/-/-/-", "D/-/-/-"]),
        ('sample,notes,depth\nA,",1\nB,"a, b",2\nC,",3\n', ["A/-/-/1", "B/-/-/2", "C/-/-/3"]),
        ('sample,notes\nA,"\nstarts on a new line"\nB,#N/A\n', ["A/-/-/-", "B/-/-/-"]),
        (
            "sample,tumor,normal\nP1,tumor,normal\nP2,sample,x.bam\n",
            ["P1/tumor/normal/-", "P2/sample/x.bam/-"],
        ),
        ("sample,tumor\nNuclear,n.bam\nTotal,t.bam\n", ["Nuclear/n.bam/-/-", "Total/t.bam/-/-"]),
        ("sample,depth\nA,1\ntotal,5\nB,2\n", ["A/-/-/1", "total/-/-/5", "B/-/-/2"]),
        ("sample,depth\nmax,3\nmin,3\nmean,3\n", ["max/-/-/3", "min/-/-/3", "mean/-/-/3"]),
    ],
)
def test_read_right(sheet, text, expected):
    assert read(sheet(text)) == expected


@pytest.mark.parametrize(
    ("text", "notices"),
    [
        ("sample\nA\nsample\nB\n", ["line 3: skipping this row, which repeats the header"]),
        ("sample,depth\nA,10\nB,20\nTotal,30\n", ["line 4: skipping this row, which sums up those above it"]),
        ("sample,depth\nA,10\nB,20\nBatch 1 total,30\n", ["line 4: skipping"]),
        ("sample,depth\nA,10\nB,20\nSum:,30\nAverage,15\n", ["line 4: skipping", "line 5: skipping"]),
    ],
)
def test_a_row_that_is_skipped_is_named(sheet, text, notices):
    said = []
    assert [row[0] for row in read(sheet(text), said)] == ["A", "B"]
    assert all(wanted in line for wanted, line in zip(notices, said, strict=True))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            f"sample,tumor\n{FILLER}sample,depth\nB,30\n",
            "line 302: looks like the header of a table with other",
        ),
        ("sample,tumor\nA,tA\nsample,notes\nB,x\n", "line 3: looks like the header"),
        ("sample,tumor,normal\nA,tA,nA\nid,normal,tumor\nB,nB,tB\n", "line 3: looks like the header"),
        ("id,tumor\nA,tA\nsample,tumor\nB,tB\n", "line 1: looks like a header, and so does line 3"),
        ("sample\nA\nsample,depth\nB,1\n", "line 1: looks like a header"),
        ("sample,tumor\nA,tA\nA2,tA2\nsample;tumor\nB;tB\n", "line 4: its cells are separated by ';'"),
        ("May\nsample,tumor\nA,tA\nJune\nsample,tumor\nB,tB\n", "line 4: looks like a title"),
        ("sample,tumor\nA,tA\n\nChecked by Kim\n", "line 4: looks like a title or a note"),
        ("sample,depth\nA,10\nB,20\nTotal,31\n", "line 4: looks like a total"),
        ("sample,tumor,depth\nA,tA,10\nTotal,-,10x\n", "line 3: looks like a total"),
        ("sample,depth\nA,10\nB,20\nSubtotal,31\nC,5\n", "line 4: looks like a total"),
        ("sample,depth\nA,10\nB,21\nTotal,31\nMean,16\n", "line 5: looks like a total"),
        ("sample,tumor,normal\nA,tA,nA\nSampleID,Normal,Tumour\nB,nB,tB\n", "line 3: looks like the header"),
        ("sample,tumor\nA,#####\n", "line 2, column tumor: its formula has failed"),
        ("sample,tumor\nA,tA\nTotal (n=1),\n", "line 3: looks like a total"),
        ('sample\ttumor\nA\ttA\nB\t"\nC\t"\n', '(?s)line 3, column tumor: " is a ditto mark.*line 4'),
        ('sample\tnotes\nA\t"big\nB\tsmall"\n', "line 2: a quote opens here and takes in"),
        ("sample,depth\n(id),(reads)\nA,1\n", "line 2: looks like a row of units"),
        ("sample,#NAME?\nA,1\n", "line 1: a column has no name: its formula has failed"),
        ("sample,notes\nA,a long remark\nB,from a fixed-width export\0\n", "line 3: has a NUL character"),
        ("sample\nA\ufeffsample\nB\n", "line 2: another file starts within this line"),
        ("sample,depth\nA,#DIV/0!\n", "line 2, column depth: its formula has failed"),
        ("sample,depth\n#N/A,\n", "line 2, column sample: its formula has failed"),
    ],
    ids=lambda value: value[:30],
)
def test_refused(sheet, text, message):
    with pytest.raises(BadInput, match=message):
        read(sheet(text))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "sample\na\nb\nc\n\n"),
        ("t.jsonl", '{"sample": 1}\n' * 3),
        ("t.json", "[{}, {}, {}]"),
        ("t.yaml", "- {}\n- {}\n- [\n"),
    ],
)
def test_too_many_rows_are_refused_before_any_is_read(tmp_path, monkeypatch, name, text):
    monkeypatch.setattr(tables, "MAX_ROWS", 2)
    monkeypatch.setattr(grid.Grid, "rows", None)
    (tmp_path / name).write_text(text)
    with pytest.raises(BadInput, match="limit of 2 rows"):
        read_table(tmp_path / name, KNOWN)


@pytest.mark.parametrize(
    ("code", "number", "text"),
    [
        ("000", 7, "007"),
        ("000", 1234, "1234"),
        ('"S"00;[Red]-0', 7, "S07"),
        ("00\\-000", 1007, "01-007"),
        ("0.00", 1.1, "1.10"),
        ("0.00", 1.125, "1.125"),
        ("0.00", 7, "7"),
        ("#,##0", 1234, "1234"),
        ("0%", 0.05, "0.05"),
        ("General", 7, "7"),
        ("0", 0.5, "0.5"),
        ("[$-409]d-mmm-yy", 45323, "2024-02-01"),
        ("h:mm", 0.5, "12:00:00"),
        ("[h]:mm", 1.5, "36:00:00"),
    ],
)
def test_a_number_reads_as_its_format_shows_it_but_unrounded(code, number, text):
    assert formatter(code)(float(number)) == text


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.yaml", "- sample:\u00a0a\n  depth: 1\n", "no-break or wide space"),
        ("t.yaml", "```yaml\n- sample: a\n```\n", "remove Markdown's"),
        ("t.json", '[{"sample":\u00a0"a"}]', "no-break or wide space"),
        ("t.json", '[{"depth": NaN}]', "JSON has no NaN"),
        ("t.jsonl", "\n", "is empty"),
    ],
)
def test_a_syntax_error_that_cannot_be_seen_has_its_cause_named(tmp_path, name, text, message):
    (tmp_path / name).write_bytes(text.encode())
    with pytest.raises(BadInput, match=message):
        read(tmp_path / name)


def test_joined_files_of_two_encodings_are_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes("sample\nJosé\n".encode("cp1252") + "sample\nMüller\n".encode())
    with pytest.raises(BadInput, match="line 4: is UTF-8, but the rest of the file is not"):
        read(tmp_path / "t.csv")


def test_a_sheet_of_samples_that_is_left_out_is_named(tmp_path):
    book = openpyxl.load_workbook(workbook(tmp_path / "t.xlsx", {}))
    other = book.create_sheet("June")
    other["A1"], other["A2"] = "sample", "b"
    book.save(tmp_path / "t.xlsx")
    assert read(tmp_path / "t.xlsx", said := []) == ["a/-/-/-"]
    assert said == [f"{tmp_path}/t.xlsx: reading the sheet 'Sheet' alone, and not 'June'"]


def test_an_array_in_a_json_lines_file_and_full_width_digits(tmp_path):
    (tmp_path / "t.jsonl").write_bytes('[\n{"depth": "\uff13\uff10"}\n]'.encode())
    assert [as_int(row["depth"]) for _, row in read_table(tmp_path / "t.jsonl")] == [30]


def workbook(path, cells, formats=None):
    book = openpyxl.Workbook()
    for place, value in ({"A1": "sample", "B1": "depth", "C1": "notes", "A2": "a"} | cells).items():
        book.active[place] = value
    for place, code in (formats or {}).items():
        book.active[place].number_format = code
    book.save(path)
    return path


def test_a_formatted_number_is_its_text_for_a_string_and_its_value_for_a_number(tmp_path):
    path = workbook(tmp_path / "t.xlsx", {"A2": 7, "B2": 1.1}, {"A2": '"S"000', "B2": "0.000"})
    [(_, row)] = read_table(path, KNOWN)
    assert (row["sample"], as_int(row["sample"]), as_float(row["depth"])) == ("S007", 7, 1.1)


@pytest.mark.parametrize(("value", "message"), [("=15*2", "was never calculated"), ("#N/A", "has failed")])
def test_a_formula_without_a_value_matters_only_where_it_is_used(tmp_path, value, message):
    assert read(workbook(tmp_path / "t.xlsx", {"C2": value})) == ["a/-/-/-"]
    with pytest.raises(BadInput, match=f"row 2, column depth: its formula {message}"):
        read(workbook(tmp_path / "t.xlsx", {"B2": value}))


@pytest.mark.parametrize(("awaits", "expected"), [(True, None), (False, ["a/-/-/0"])])
def test_a_result_of_0_is_believed_only_in_a_workbook_that_was_calculated(tmp_path, awaits, expected):
    with (
        zipfile.ZipFile(workbook(tmp_path / "s.xlsx", {"B2": "=1-1"})) as source,
        zipfile.ZipFile(tmp_path / "t.xlsx", "w") as copy,
    ):
        for name in source.namelist():
            text = source.read(name).decode().replace("<v />", "<v>0</v>").replace("<v></v>", "<v>0</v>")
            copy.writestr(name, text if awaits else text.replace('fullCalcOnLoad="1"', ""))
    if expected:
        assert read(tmp_path / "t.xlsx") == expected
    else:
        with pytest.raises(BadInput, match="never calculated"):
            read(tmp_path / "t.xlsx")


def test_a_stray_cell_far_away_is_ignored_if_blank_and_named_if_not(tmp_path):
    assert read(workbook(tmp_path / "t.xlsx", {"XFD1048576": " "})) == ["a/-/-/-"]
    with pytest.raises(BadInput, match="row 1048576: 'x' is under no name"):
        read(workbook(tmp_path / "t.xlsx", {"XFD1048576": "x"}))


def test_an_opendocument_sheet(tmp_path):
    def cell(text, attributes='o:value-type="string"'):
        return f"<t:table-cell {attributes}><x:p>{text}</x:p></t:table-cell>"

    def save(last):
        rows = [
            cell("sample") + cell("depth"),
            cell("007", 'o:value-type="float" o:value="7"')
            + cell("30.00", 'o:value-type="float" o:value="30" t:number-rows-spanned="2"'),
            cell('a<x:s x:c="2"/><x:span>b</x:span>') + "<t:covered-table-cell/>",
        ]
        names = {"o": "office", "t": "table", "x": "text"}
        spaces = (f'xmlns:{k}="urn:oasis:names:tc:opendocument:xmlns:{v}:1.0"' for k, v in names.items())
        with zipfile.ZipFile(tmp_path / "t.ods", "w") as archive:
            archive.writestr(
                "content.xml",
                f"<o:document-content {' '.join(spaces)}><t:table>"
                + "".join(f"<t:table-row>{row}</t:table-row>" for row in rows)
                + '<t:table-row t:number-rows-repeated="1000000"><t:table-cell/></t:table-row>'
                + f"<t:table-row>{last}</t:table-row></t:table></o:document-content>",
            )
        return tmp_path / "t.ods"

    far = '<t:table-cell t:number-columns-repeated="16000"/>' + cell(" ")
    assert read(save(far)) == ["007/-/-/30", "a  b/-/-/30"]
    with pytest.raises(BadInput, match="row 1000004, column depth: its formula was never calculated"):
        read(save(cell("c") + '<t:table-cell t:formula="of:=1+1"/>'))
