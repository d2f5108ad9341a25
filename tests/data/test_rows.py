"""Every format and every messy form of a file gives the rows of a clean one."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from afinar import InputError
from afinar.data import json_files
from afinar.data.rows import Columns, read_rows
from tests.support.rows import chat, write

PAIRS = [("Café, code?", "007"), ('Say "NA"; now', "NA"), ("Two\nlines: €5", "1.50")]
TABLE = [("prompt", "completion"), *PAIRS]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
CLASSIFY = Columns("classify")


def delimited(table, **settings):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | settings).writerows(table)
    return text.getvalue()


def workbook(merged=(), **sheets):
    book, content = openpyxl.Workbook(), io.BytesIO()
    for name, table in sheets.items():
        sheet = book.create_sheet(name)
        for cells in table:
            sheet.append(cells)
    for cells in merged:
        sheet.merge_cells(cells)
    book.save(content)
    return content.getvalue()


def parquet(records):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


CSV = delimited(TABLE)
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
COLUMNS = {name: [record[name] for record in RECORDS] for name in TABLE[0]}
FORMS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.csv": CSV.encode("utf-16"),
    "no-bom.csv": CSV.encode("utf-16-be"),
    "windows.csv": CSV.encode("cp1252"),
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "semicolons.csv": "sep=;\n" + delimited(TABLE, delimiter=";"),
    "blank.csv": delimited([[], TABLE[0], ["", ""], *PAIRS, [" "]]),
    "title.csv": delimited([["Text"], ["Exported", "today"], [], *TABLE]),
    "case.CSV": delimited([(" PROMPT", "Completion "), *PAIRS]),
    "index.csv": delimited([("", *TABLE[0], ""), *((7, *pair, "") for pair in PAIRS)]),
    "total.csv": delimited([("n", *TABLE[0]), *((7, *pair) for pair in PAIRS), ["Total"]]),
    "padded.csv": "prompt, completion\n" + delimited(PAIRS, quoting=1).replace('","', '", "'),
    "joined.csv": delimited(TABLE[:2]) + "\ufeff" + delimited([TABLE[0], *PAIRS[1:]]),
    "fenced.csv": f"```csv\n{CSV}```\n",
    "clean.tsv": delimited(TABLE, delimiter="\t"),
    "excel.txt": delimited(TABLE, delimiter="\t").encode("utf-16"),
    "clean.jsonl": LINES,
    "lines.txt": LINES,
    "no-suffix": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "fenced.jsonl": f"```jsonl\n// made today\n{LINES}```",
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "number.jsonl": LINES.replace('"1.50"', "1.50"),
    "list.json": json.dumps(RECORDS),
    "indented.json": json.dumps(RECORDS, indent=2),
    "objects.json": "".join(json.dumps(record, indent=2) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "columns.json": json.dumps(COLUMNS),
    "pandas.json": json.dumps({name: dict(enumerate(cells)) for name, cells in COLUMNS.items()}),
    "book.xlsx": workbook(notes=[["Read me"]], data=[["Title"], [], *TABLE]),
    "table.parquet": parquet(RECORDS),
}


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_rows(tmp_path / name, columns)

    return read


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_rows(read, name):
    rows = read(name, FORMS[name])
    assert [row.messages for row in rows] == [chat(*pair) for pair in PAIRS]
    assert (len(rows), len(rows.warnings)) == (3, name in ("windows.csv", "total.csv"))


@pytest.mark.parametrize(
    ("text", "encoding", "name"),
    [
        ("Qui a écrit cela ? «\xa0Il a créé\xa0»", "cp1252", "Windows-1252"),
        ("naïve", "cp1252", "Windows-1252"),
        ("perché la città è così", "cp1252", "Windows-1252"),
        ("x² y³", "cp1252", "Windows-1252"),
        ("Dziękuję; wszystko w porządku. Życzę miłego dnia", "cp1250", "Windows-1250"),
        ("Привет. Как дела?", "cp1251", "Windows-1251"),
        ("你好吗 我很好谢谢", "gbk", "GB18030"),
    ],
)
@pytest.mark.parametrize("plain_rows", [0, 12])
def test_another_encoding_is_found_and_named(read, text, encoding, name, plain_rows):
    content = "text\n" + ("word " * 20_000 + "\n") * plain_rows + text
    rows = read("a.csv", content.encode(encoding))
    assert list(rows)[-1].text == text
    [warning] = rows.warnings
    assert f"read as {name}. See --encoding" in warning


def test_an_encoding_that_is_named_is_obeyed(read):
    rows = read("a.txt", "café".encode("mac_roman"), Columns(encoding="mac-roman"))
    assert ([row.text for row in rows], rows.warnings) == (["café"], [])
    with pytest.raises(InputError, match="is not all utf-8 text"):
        read("a.txt", "café!".encode("cp1252"), Columns(encoding="utf-8"))


@pytest.mark.parametrize("block", [1, 7, 50])
def test_a_json_list_may_be_cut_into_blocks_anywhere(read, monkeypatch, block):
    monkeypatch.setattr(json_files, "_BLOCK", block)
    records = [record | {"checked": False, "score": -1.5e-7} for record in RECORDS]
    rows = list(read("list.json", json.dumps(records, indent=1)))
    assert [row.record for row in rows] == records
    assert [row.place.rpartition(" ")[2] for row in rows] == ["2", "8", "14"]


SYSTEM = {"role": "system", "content": "Be brief."}
SHAREGPT = [{"from": "human", "value": "Who?"}, {"from": "gpt", "value": "Me"}]
PARTS = chat([{"type": "text", "text": "Who?"}], [{"type": "text", "text": "Me"}])
LAYOUTS = [
    ({"messages": chat("Who?", "Me")}, chat("Who?", "Me")),
    ({"messages": json.dumps(chat("Who?", "Me"))}, chat("Who?", "Me")),
    ({"messages": PARTS}, chat("Who?", "Me")),
    ({"conversations": SHAREGPT, "system": "Be brief."}, [SYSTEM, *chat("Who?", "Me")]),
    ({"instruction": "Add", "input": "1, 2", "output": 3, "text": "x"}, chat("Add\n\n1, 2", "3")),
    ({"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]}, chat(*"abcd")),
    ({"Question": "Who?", "Answer": "Me", "tags": [{"id": 1}]}, chat("Who?", "Me")),
    ({"input": "Who?", "output": "Me"}, chat("Who?", "Me")),
    ({"prompt": "Who?", "completion": "Me", "answer": "no", "input": "no"}, chat("Who?", "Me")),
    ({"prompt": chat("Who?"), "completion": chat("", "Me")[1:]}, chat("Who?", "Me")),
]


@pytest.mark.parametrize(("record", "expected"), LAYOUTS)
def test_layouts(read, record, expected):
    for rows in (read("a.jsonl", json.dumps(record)), read("a.parquet", parquet([record]))):
        assert [row.messages for row in rows] == [expected]


def test_named_columns(read):
    content = "q,a,prompt,completion\nWho?,Me,no,no\n"
    rows = read("a.csv", content, Columns(prompt="Q", completion="a"))
    assert [row.messages for row in rows] == [chat("Who?", "Me")]
    assert rows.columns == {"q": True, "a": True, "prompt": False, "completion": False}
    assert [row.text for row in read("a.csv", content, Columns(text="a"))] == ["Me"]


def test_quotes_in_a_tsv_file_that_does_not_escape_them_are_text(read):
    rows = read("a.tsv", 'sentence\tlabel\n"Well\t10\n"No" he said\t9\n', CLASSIFY)
    assert [(row.text, row.label) for row in rows] == [('"Well', "10"), ('"No" he said', "9")]
    assert rows.labels == ("9", "10")
    assert "(see line 2)" in rows.warnings[0]


def test_a_cell_that_is_merged_down_belongs_to_each_of_its_rows(read):
    table = [
        ["Tickets"],
        ["Message", "Team\n(assigned)", "Refund"],
        [None, None, "in €"],
        *(["a", "billing", 1], ["b", None, 2], [], ["c"], ["d", "repairs"], [None, None, 3]),
    ]
    content = workbook(["A1:C1", "A2:A3", "B2:B3", "B4:B7"], data=table)
    rows = read("a.xlsx", content, Columns(prompt="message", completion="Team (assigned)"))
    expected = [("a", "billing"), ("b", "billing"), ("c", "billing"), ("d", "repairs")]
    assert [row.messages for row in rows] == [chat(*pair) for pair in expected]
    with pytest.raises(InputError, match=r"\['Message', 'Team \(assigned\)', 'Refund'\]"):
        read("a.xlsx", content, Columns(prompt="message", completion="Team"))


def test_headings_among_the_rows_and_notes_beside_them_are_left_out(read):
    table = [("n", *TABLE[0]), (None, "January"), (1, "a", "b", "ask Ana"), ["Sum"], (2, "c", "d")]
    rows = read("a.xlsx", workbook(["B2:C2", "A4:C4"], data=table))
    assert [row.messages for row in rows] == [chat("a", "b"), chat("c", "d")]


@pytest.mark.parametrize("stray", ["Z1048576", "XFD1048576"])
def test_a_stray_cell_far_from_the_rows_costs_nothing(tmp_path, stray):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    cells = {"B2": "prompt", "D2": "completion", "B5": "a", "D5": "b", "B900": "c", stray: " "}
    for place, text in cells.items():
        book.active[place] = text
    book.active.merge_cells("D5:D901")
    book.save(path)
    found = [(row.place.rpartition(" ")[2], row.messages) for row in read_rows(path)]
    assert found == [("5", chat("a", "b")), ("900", chat("c", "b"))]


def test_an_ods_file_with_a_gap_of_a_million_rows_keeps_their_numbers(tmp_path):
    def row(*texts, times=1):
        cell = '<table:table-cell office:value-type="string"><text:p>{}</text:p></table:table-cell>'
        cells = (
            "".join(map(cell.format, texts))
            or '<table:table-cell table:number-columns-repeated="9"/>'
        )
        return f'<table:table-row table:number-rows-repeated="{times}">{cells}</table:table-row>'

    rows = row(*TABLE[0]) + row(times=2) + row("a", "b") + row(times=1_000_000) + row("c", "d")
    sheets = {"notes": row("Read me"), "rows": rows}.items()
    tables = "".join(f'<table:table table:name="{n}">{each}</table:table>' for n, each in sheets)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr("content.xml", f"<office:spreadsheet>{tables}</office:spreadsheet>")
    tracemalloc.start()
    found = [(row.place.rpartition(" ")[2], row.messages) for row in read_rows(tmp_path / "a.ods")]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == [("4", chat("a", "b")), ("1000005", chat("c", "d"))]
    assert peak < 5_000_000


def test_a_spreadsheets_cells_lose_the_spaces_around_them(read):
    table = [TABLE[0], ("  a  b\xa0", " c \n"), ("\n d", "  if e:\n    f ")]
    rows = read("a.xlsx", workbook(data=table))
    assert [row.messages for row in rows] == [chat("a  b", "c"), chat("d", "  if e:\n    f")]
    assert not rows.warnings


def test_other_files_keep_them_and_one_after_an_answer_is_reported(read):
    rows = read("a.csv", "prompt,completion\na , b\nc,d \ne,f \n")
    assert [row.messages for row in rows] == [chat("a ", " b"), chat("c", "d "), chat("e", "f ")]
    [warning] = rows.warnings
    assert "line 3: the answer ends with a space" in warning


def test_a_sheet_can_be_named_and_a_table_that_is_passed_over_is_reported(read):
    content = workbook(train=TABLE, test=TABLE[:2])
    rows = read("a.xlsx", content, Columns(sheet="Test"))
    assert ([row.messages for row in rows], rows.warnings) == ([chat(*PAIRS[0])], [])
    [warning] = read("a.xlsx", workbook(faq=TABLE, tickets=[("q", "a"), *PAIRS])).warnings
    assert "sheet 'faq'" in warning
    assert "['tickets']" in warning
    with pytest.raises(InputError, match="Did you mean 'train'"):
        read("a.xlsx", content, Columns(sheet="trian"))
    with pytest.raises(InputError, match="not a spreadsheet"):
        read("a.csv", CSV, Columns(sheet="train"))


def test_a_spreadsheets_cells_read_as_they_were_typed(read):
    cells = [7, 0.1 + 0.2, 1e-5, True, datetime.datetime(2024, 2, 1), "007"]
    rows = read("a.xlsx", workbook(data=[["text"], *([cell] for cell in cells)]))
    assert [row.text for row in rows] == ["7", "0.3", "0.00001", "TRUE", "2024-02-01", "007"]


def test_rows_to_predict_for_need_no_labels(read):
    predict = Columns("predict")
    assert [row.label for row in read("a.csv", "text,label\na,\nb,x\n", predict)] == [None, "x"]
    assert [row.text for row in read("a.csv", "n,text\n1, \n2,b\n", predict)] == ["", "b"]
    assert [row.text for row in read("a.txt", "one\n\ntwo\n", predict)] == ["one", "two"]


REFUSED = [
    ("a.csv", "prompt,completion\na,b\n\nc, d,e\n", "line 4: it has more cells"),
    ("a.csv", 'prompt,completion\n"a\nb",c\n"d,e\nf,g\n', "line 4: a quoted cell"),
    ("a.tsv", 'prompt\tcompletion\n"a ""b"""\tc\n"d\te\n', "line 3: a quoted cell does"),
    ("a.tsv", '"prompt"\t"completion"\n"a"\t"b" c"\n', "line 2: a quoted cell"),
    ("a.csv", "Title\npromt;completion\na, b, c;d\ne;f\n", "line 2: no 'prompt'.*mean 'promt'"),
    ("a.csv", "q,a,type\nWho?,Me,text\nWhy?,So,text\n", r"line 1: no 'prompt' among.*'type'"),
    ("a.csv", "prompt,Prompt,completion\na,b,c\n", "line 1: each of .* could be the prompt"),
    ("a.csv", "question,answer,output\na,b,c\n", "could be the completion.*--completion-column"),
    ("a.csv", "text\ncafé\n".encode() + b"caf\xe9\n", "line 3: some bytes are not UTF-8"),
    ("a.csv", "prompt,completion\n", "has no rows"),
    ("a.jsonl", "", "has no rows"),
    ("a.jsonl", json.dumps({"messages": chat(" ", "Me")}), "line 1: the prompt is empty"),
    ("a.jsonl", LINES + '{"text": "a"}', "line 4: it is plain text, unlike line 1"),
    ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("a.jsonl", "<!DOCTYPE html>\n<html>", "web page"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "damaged gzip"),
    ("a.json", json.dumps(RECORDS, indent=1)[:-2], "no closing"),
    ("a.json", json.dumps(RECORDS, indent=1).replace('"NA"\n', "NA\n"), "line 8: not valid JSON"),
    ("a.xlsx", workbook(train=TABLE, test=TABLE), r"sheets \['train', 'test'\]"),
    ("a.xlsx", workbook(data=[[], *TABLE, ["Total"]]), "sheet 'data', row 6: an answer is empty"),
    ("a.xlsx", workbook(data=TABLE)[:500], "cannot be read as a spreadsheet"),
    ("a.parquet", parquet([*RECORDS, {"prompt": "a"}]), "row 4: the assistant's text is null"),
    ("a.parquet", parquet(RECORDS)[:-9], "cannot be read as Parquet"),
]


@pytest.mark.parametrize(("name", "content", "cause"), REFUSED, ids=[row[2] for row in REFUSED])
def test_a_bad_or_ambiguous_file_is_refused_with_the_cause(read, name, content, cause):
    with pytest.raises(InputError, match=f"(?s){name}.*{cause}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,label\na,Spam\nb,spam\n", "line 3: the label 'spam' is spelt 'Spam' at"),
        ("a.csv", "text,label\na,x\nb,\n", "line 3: the label is empty"),
        ("a.csv", "text,class\na,x\n", "--label-column"),
        ("a.txt", "Some prose.", "no columns or labels"),
    ],
)
def test_doubtful_labels_are_refused(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content, CLASSIFY)


def test_every_bad_row_is_named_by_its_line(tmp_path):
    rows = [
        {"prompt": "fine", "completion": "fine"},
        {"promt": "a", "completion": "b"},
        {"prompt": "a", "completion": None},
        {"messages": chat("no answer")},
        {"messages": [{"role": "bot", "content": "a"}]},
        {"prompt": "\ud83d", "completion": "b"},
    ]
    path = write(tmp_path / "rows", rows)
    path.write_text(path.read_text() + "{oops\n")
    with pytest.raises(InputError) as caught:
        read_rows(path)
    causes = [
        "mean 'promt'",
        "null",
        "no assistant answer",
        "'bot'",
        "half of",
        "not a JSON object",
    ]
    lines = str(caught.value).splitlines()[1:]
    for number, (line, cause) in enumerate(zip(lines, causes, strict=True), 2):
        assert line.startswith(f"  line {number}: ")
        assert cause in line


@pytest.mark.parametrize(
    ("name", "start", "row", "end"),
    [
        ("a.jsonl", "", '{"text": "%s"}\n', ""),
        ("a.json", "[", '{"text": "%s"},', "]"),
        ("a.csv", "text\n", "%s\n", ""),
        ("a.txt", "", "%s", ""),
    ],
)
def test_a_file_is_never_held_in_memory(tmp_path, name, start, row, end):
    (tmp_path / name).write_text(start + row % ("word " * 2000) * 1500 + end)
    tracemalloc.start()
    characters = sum(len(row.text) for row in read_rows(tmp_path / name))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert characters == 15_000_000
    assert peak < 5_000_000


def test_reading_rows_imports_no_torch():
    check = "import sys, afinar.data.rows; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check], check=False).returncode == 0
