import csv
import gzip
import io
import json
import math
import zipfile

import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from raybench import InputError
from raybench.limits import Limit
from raybench.tables import delimited, load_table, loading

HOUSES = pl.DataFrame(
    {
        "town": ["Málaga", "Lyon, Rhône", None, "Zürich"],
        "rooms": [3, None, 5, 2],
        "price": [1250.5, 980.25, -12.0, 1234567.75],
    }
)
CLEAN = HOUSES.write_csv()
HEADER, BODY = CLEAN.split("\n", 1)
EUROPEAN = "town;rooms;price\nMálaga;3;1.250,5\nLyon, Rhône;;980,25\n;5;-12\nZürich;2;1.234.567,75\n"


def read_table(path, decimal=None):
    table = load_table(path, decimal=decimal)
    return pl.DataFrame(
        table.numbers(name).values if table.numeric_share(name) == 1 else table.cells[name].str.normalize()
        for name in table.columns
    )


def parquet(frame):
    return written(frame.write_parquet)


def written(write):
    write(buffer := io.BytesIO())
    return buffer.getvalue()


def workbook(**sheets):
    def write(buffer):
        with xlsxwriter.Workbook(buffer) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for position, row in enumerate(rows):
                    sheet.write_row(position, 0, row)

    return written(write)


SHEET = [HOUSES.columns, *HOUSES.rows()]
SAVED = {
    "clean": CLEAN,
    "Windows": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "UTF-16": HOUSES.write_csv(separator="\t").encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "cp1252": CLEAN.encode("cp1252"),
    "split accents": CLEAN.replace("á", "a\u0301"),
    "gzip": gzip.compress(CLEAN.encode()),
    "quoted": HOUSES.write_csv(quote_style="always"),
    "decimal commas": EUROPEAN,
    "spaces in thousands": EUROPEAN.replace(".", "\u202f"),
    "money": 'town,rooms,price\nMálaga,3,"$1,250.50"\n"Lyon, Rhône",NA,$980.25\n'
    ',5,($12)\nZürich,2,"$1,234,567.75"',
    "typographic": CLEAN.replace("-", "−").replace("980", "９８０"),
    "sep line": "sep=;\n" + EUROPEAN,
    "title": f"Houses, 2024\n\n{CLEAN}",
    "padded title": f"Houses,,\n,,\n{CLEAN},,\n,,\n",
    "export details": f"Exported by:,agent\nRows,4\n\n{CLEAN}",
    "comments": f"# made by a script\n{HEADER}\n# first batch\n{BODY}",
    "group row": f"where,what,what\n{CLEAN}",
    "units": f"{HEADER}\n,(count),(EUR)\n{BODY}",
    "footer": f"{CLEAN}\nSource: the land registry\n",
    "repeated header": CLEAN.replace("Zürich", f"{HEADER}\nZürich"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "padded cells": HOUSES.write_csv(separator=";").replace(";", " ; "),
    "Markdown": "```\n| town | rooms | price |\n|:--|---|--:|\n"
    + "".join(f"|{line}|\n" for line in HOUSES.write_csv(separator="|").splitlines()[1:])
    + "```",
    "Parquet": parquet(HOUSES),
    "Arrow": written(HOUSES.write_ipc),
    "Arrow stream": written(HOUSES.write_ipc_stream),
    "Avro": written(lambda buffer: HOUSES.write_avro(buffer, name="houses")),
    "Excel": workbook(Houses=SHEET),
    "Excel with a title and a cover": workbook(Cover=[["Read me"]], Houses=[["Houses, 2024"], [], *SHEET]),
    "records": HOUSES.write_json(),
    "JSON Lines": "// houses\n" + HOUSES.write_ndjson(),
    "columns": json.dumps(HOUSES.to_dict(as_series=False)),
    "wrapped": json.dumps({"version": 2, "rows": HOUSES.to_dicts()}),
    "split": json.dumps({"columns": HOUSES.columns, "data": HOUSES.rows()}),
}


@pytest.fixture
def file(tmp_path):
    def write(content):
        (tmp_path / "table.dat").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "table.dat"

    return write


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_is_saved(file, way):
    table = read_table(file(SAVED[way]))
    assert (table.columns, table.rows()) == (HOUSES.columns, HOUSES.rows())


@pytest.mark.parametrize(
    ("encoding", "towns"),
    [
        ("cp1251", ["Москва", "Нижний Новгород", "Екатеринбург"]),
        ("cp932", ["とうきょう", "横浜市のみなと", "さいたま市"]),
    ],
)
def test_legacy_encodings_of_other_scripts(file, encoding, towns):
    text = "town,price\n" + "".join(f"{town},{price}\n" for price, town in enumerate(towns * 3))
    assert read_table(file(text.encode(encoding)))["town"].to_list() == towns * 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a,b\n1.234,5\n", {"a": [1.234], "b": [5]}),
        ("a;b\n1.234;0,5\n", {"a": [1234], "b": [0.5]}),
        ("a;b\n1.234;0.5\n", {"a": [1.234], "b": [0.5]}),
        ("a;b\n1,234;1\n0,125;2\n", {"a": [1.234, 0.125], "b": [1, 2]}),
        ('a,b\n"250,000",1\n"1,200,000",2\n', {"a": [250_000, 1_200_000], "b": [1, 2]}),
        ("a,b\n93.5%,1e-3\n0.5,.5\n", {"a": [0.935, 0.5], "b": [0.001, 0.5]}),
        ("a,b\n9007199254740992,inf\n", {"a": [2**53], "b": [math.inf]}),
        ("a\n1\n2\n", {"a": [1, 2]}),
        ("town\nSan Remo\nLe Mans\n", {"town": ["San Remo", "Le Mans"]}),
        ("1,2\n3,4\n", {"column_1": [1, 3], "column_2": [2, 4]}),
        (",a,a\n0,1,2\n", {"column_1": [0], "a": [1], "a (2)": [2]}),
        ("seed,0.1,0.3\n1,5,6\n2,7,8\n", {"seed": [1, 2], "0.1": [5, 7], "0.3": [6, 8]}),
        ("a   b\n1   0.5\n22  1.5\n", {"a": [1, 22], "b": [0.5, 1.5]}),
        ("a\tb\nx\t1\t2\ny\t3\t4\n", {"column_1": ["x", "y"], "a": [1, 3], "b": [2, 4]}),
        ('a,b\n5" pipe,1\nnail,2\n3" bolt,3\n', {"a": ['5" pipe', "nail", '3" bolt'], "b": [1, 2, 3]}),
        ('a, b\n1, "x, y"\n2, "z" \n', {"a": [1, 2], "b": ["x, y", "z"]}),
        ("a,b,c\n#1,2,\n# a remark\n#2,3,4\n", {"a": ["#1", "#2"], "b": [2, 3], "c": [None, 4]}),
        (
            "red,s\nblue,s\nred,m\nred,s\n",
            {"column_1": ["red", "blue", "red", "red"], "column_2": list("ssms")},
        ),
        ("hue,size\nred,s\nhue,size\nred,m\n", {"hue": ["red", "red"], "size": ["s", "m"]}),
        (",a\n0,x\n1,y\n", {"column_1": [0, 1], "a": ["x", "y"]}),
        ('{"a": NaN, "b": 1}\n{"a": "x", "b": 2}', {"a": ["NaN", "x"], "b": [1, 2]}),
        ('{"a": 1e-12, "b": " x"}\n{"a": "2", "b": ""}', {"a": [1e-12, 2], "b": ["x", None]}),
        ('{"a": {"b": 1}}\n{"a": {"c": 2}}', {"a.b": [1, None], "a.c": [None, 2]}),
        ('{"a": 1} {"a": 2}\n{"a": 3}\n{"a": 4},\n', {"a": [1, 2, 3, 4]}),
        ("a,b\nx;y,1\nz;w,2\n", {"a": ["x;y", "z;w"], "b": [1, 2]}),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", {"a": [1, 4, 6], "b": [2, 5, 7], "c": [3, None, 8]}),
        ("a,b\nx,oops\ny,1\nz,2\nw,3\n", {"a": list("xyzw"), "b": ["oops", "1", "2", "3"]}),
        ("a,b,c\nx,,\ny,1,2\nz,2,3\n", {"a": list("xyz"), "b": [None, 1, 2], "c": [None, 2, 3]}),
        ("a,b\nNone,x\nNA,y\n,z\nwood,w\n", {"a": ["None", "NA", None, "wood"], "b": list("xyzw")}),
        ('a,b\n"two\n---\nlines",1\n', {"a": ["two\n---\nlines"], "b": [1]}),
        ('{"x": {"7": 1, "3": 2}, "y": {"3": 5, "7": 6}}', {"index": [7, 3], "x": [1, 2], "y": [6, 5]}),
        ('[{"a": {"b": 1}}, {"c": true}]', {"a.b": [1, None], "c": [None, "true"]}),
    ],
)
def test_small_tables(file, text, expected):
    assert read_table(file(text)).to_dict(as_series=False) == expected


@pytest.mark.parametrize("text", ["a;b\n1,234;5\n", "a;b\n1.234;5\n", 'a,b\n"1,234",5\n'])
def test_a_number_with_two_readings_is_refused_until_one_is_chosen(file, text):
    with pytest.raises(InputError, match=r"two readings.* line 2 is (1234 .* 1\.234|1\.234 .* 1234) with"):
        read_table(file(text))
    assert {read_table(file(text), decimal=mark)["a"][0] for mark in ("point", "comma")} == {1.234, 1234}
    assert load_table(file(text)).numbers("b").values.to_list() == [5]


def test_a_stray_word_among_numbers_can_be_named(file):
    table = load_table(file("a,b\n" + "1,2\n" * 30 + "3,approx 4\n"))
    assert (
        table.name_cells("b", table.numbers("b").unreadable.arg_true().to_list()) == "'approx 4' on line 32"
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"a,b\n", "no rows"),
        (b"a,b\n1,2\n3,4,5\n6,7\n", "3 cells on line 3"),
        (b"a,b\n1,5,2,5\n3,5,4,5\n", "4 cells on line 2"),
        (b'a,b\n1,2\n3,"4\n5,6\n', "quote on line 3"),
        (b'[{"a": 1}, {"a"', "not valid JSON"),
        (b'[{"a": 1, "a": 2}]', "'a' twice"),
        (b"[" * 100_000, "nested too deeply"),
        (workbook(One=SHEET, Two=SHEET), "each of the sheets 'One', 'Two'"),
        (b"ARROW1 and no more", "damaged Arrow"),
        (b"a" + b",a" * 20_000 + b"\n1,2\n", "20,001 columns, and the limit is 20,000"),
        (b"PK\x03\x04sheet", "save the sheet as CSV"),
        (parquet(HOUSES)[:-30], "damaged Parquet"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-9], "damaged gzip"),
        (bytes(range(256)) * 9, "not a text file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_table_is_refused_with_its_cause(file, content, cause):
    with pytest.raises(InputError, match=cause):
        read_table(file(content))


def test_paths_and_sizes_are_checked(file, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "MOST_BYTES", 2_000_000)
    large = b"a,b\n" + b"1,2\n" * 500_000
    for path, cause in (
        (tmp_path, "is a folder"),
        (tmp_path / "none", "no file"),
        ("/dev/zero", "limit of 2 MB"),
    ):
        with pytest.raises(InputError, match=cause):
            read_table(path)
    for content in (large, gzip.compress(large)):
        with pytest.raises(InputError, match="limit of 2 MB"):
            read_table(file(content))


def test_a_sheet_is_chosen_by_name_and_keeps_its_digits_errors_and_row_numbers(tmp_path):
    def write(buffer):
        with xlsxwriter.Workbook(buffer) as book:
            book.add_worksheet("Other").write_row(0, 0, ["x", "y"])
            sheet = book.add_worksheet("Runs")
            for position, row in enumerate([["a", "b"], [1.25e-12, 1.234], [2, 5.678]], 2):
                sheet.write_row(position, 1, row)
            sheet.write(5, 1, 3)
            sheet.write_formula(5, 2, "=1/0", None, "#DIV/0!")

    (tmp_path / "book.xlsx").write_bytes(written(write))
    table = load_table(f"{tmp_path}/book.xlsx#runs")
    assert table.numbers("a").values.to_list() == [1.25e-12, 2, 3]
    assert table.numbers("b").values.to_list() == [1.234, 5.678, None]
    assert table.name_cells("b", [2]) == "'#DIV/0!' on line 6"
    with pytest.raises(InputError, match=r"no sheet 'Run'.*\n.*Runs"):
        load_table(f"{tmp_path}/book.xlsx#Run")


@pytest.mark.parametrize("remark", ["", "# a remark"])
def test_lines_are_counted_past_blank_ones_and_cells_of_several(file, remark):
    table = load_table(file(f'title\n\na,b\n"x\ny",1\n\n{remark}\nz,2\n'))
    assert [table.place(row) for row in range(2)] == ["line 4", "line 8"]


def test_too_many_rows_are_refused_before_they_are_parsed(file, monkeypatch):
    four = Limit(4, "rows", "Give fewer.")
    saved = [SAVED[way] for way in ("title", "JSON Lines", "Parquet", "Excel")]
    assert [load_table(file(content), most_rows=four).cells.height for content in saved] == [4] * 4
    monkeypatch.setattr(delimited, "_cells", None)
    for content in saved:
        with pytest.raises(InputError, match="rows, and the limit is 3"):
            load_table(file(content), most_rows=Limit(3, "rows", "Give fewer."))


def test_a_workbook_is_measured_unpacked(file, monkeypatch):
    monkeypatch.setattr(loading, "MOST_BYTES", 2_000_000)

    def write(buffer):
        with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("xl/worksheets/sheet1.xml", " " * 3_000_000)

    with pytest.raises(InputError, match="unpacked, is larger"):
        load_table(file(written(write)))


WORDS = st.text(' ,;|"\tab', max_size=6).map(lambda text: f"w{text}w")
ROWS = st.tuples(st.integers(-99, 99), WORDS, st.floats(allow_nan=False, allow_infinity=False))


@settings(max_examples=150)
@given(st.lists(ROWS, min_size=1, max_size=8), st.sampled_from(",;\t|"), st.permutations(range(3)))
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator, order):
    rows = [tuple(row[i] for i in order) for row in [("seed", "note", "score"), *rows]]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="") as saved:
        csv.writer(saved, delimiter=separator).writerows(rows)
    table = read_table(path, decimal="point")
    assert [tuple(table.columns), *table.rows()] == rows
