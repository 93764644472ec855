"""`mtmd ask`: table outputs, failures and pruning."""

import json
import shutil
from pathlib import Path

import pytest

import mtmd
from mtmd.jobs.answer_tables import build_columns
from tests.jobs.conftest import read_lines, read_rows
from tests.support import needs
from tests.tools.media import pdf_bytes


def object_schema(**properties):
    return {"properties": properties, "required": list(properties)}


ITEM = object_schema(what={"enum": ["tea", "café"]}, count={"type": "integer", "minimum": 0, "maximum": 9})
RECEIPT = object_schema(
    Name={"const": "=shop"},
    total={"enum": [-1.5, 20]},
    paid={"type": "boolean"},
    note={"type": "null"},
    items={"type": "array", "items": {"$ref": "#/$defs/item"}, "minItems": 1, "maxItems": 2},
) | {"$defs": {"item": ITEM}}
FLAGS = "-j", json.dumps(RECEIPT), "-n", 400
COLUMNS = ["name", "text", "finish_reason", "data.Name", "total", "paid", "note", "items"]


def test_schema_fields_become_columns_and_parsed_data(ask):
    assert ask(*FLAGS)[0] == ask(*FLAGS, "-o", "out.csv")[0] == 0
    assert [line["data"] for line in read_lines()] == [json.loads(line["text"]) for line in read_lines()]
    for row, data in zip(read_rows("out.csv"), (line["data"] for line in read_lines()), strict=True):
        assert list(row) == COLUMNS
        assert row["data.Name"] == "'=shop"
        assert float(row["total"]) == data["total"]
        assert row["note"] == ""
        assert row["paid"] == str(data["paid"])
        assert json.loads(row["items"]) == data["items"]


@needs("pyarrow")
def test_parquet_is_typed_and_resumes(ask):
    import pyarrow
    from pyarrow.parquet import read_table

    Path("in/zz.png").write_bytes(b"")
    ask(*FLAGS)
    assert "6 cut short" in ask(*FLAGS, "-n", 3, "-o", "out.parquet")[1]
    types = (truncated := read_table("out.parquet")).schema.types
    assert truncated["total"].null_count == 7
    assert "6 stored" in ask(*FLAGS, "-o", "out.parquet")[1]
    assert "0 stored, 6 unchanged" in ask(*FLAGS, "-o", "out.parquet")[1]
    table, item = read_table("out.parquet"), pyarrow.struct({"what": "string", "count": "int64"})
    assert table.column_names == [*COLUMNS, "error"]
    assert table.schema.types == types
    assert [types[4], types[5], types[7]] == [pyarrow.float64(), pyarrow.bool_(), pyarrow.list_(item)]
    actual = {row["name"]: (row["total"], row["items"], row["error"]) for row in table.to_pylist()}
    assert actual == {
        line["name"]: (*map((line["data"] or {}).get, ("total", "items")), line.get("error"))
        for line in read_lines()
    }


@needs("pyarrow")
def test_integer_overflow_warns_and_stores_null(ask):
    from pyarrow.parquet import read_table

    schema = json.dumps(object_schema(id={"type": "integer"}))
    ask("-j", schema, "-n", 1, "-o", "out.parquet")
    journal, completed = Path(".out.parquet.jsonl"), {"finish_reason": "stop", "data": {"id": 2**70}}
    journal.write_text("".join(json.dumps(line | completed) + "\n" for line in read_lines(journal)))
    assert "does not fit its column" in ask("-j", schema, "-n", 1, "-o", "out.parquet")[1]
    assert read_table("out.parquet")["id"].null_count == 6


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": ["a", "b"]}, {"data": "string"}),
        ({"type": "array", "items": ITEM}, {"data": [{"what": "string", "count": "integer"}]}),
        ({"type": "object", "additionalProperties": {"type": "number"}}, {"data": "json"}),
        (object_schema(a={"anyOf": [{"type": "integer"}, {"type": "null"}]}), {"a": "integer"}),
        (object_schema(a={"type": ["integer", "string"]}, b={}, c=True), dict.fromkeys("abc", "json")),
        (object_schema(a={"type": "string", "allOf": [{"pattern": "x"}]}), {"a": "string"}),
        (
            {"anyOf": [object_schema(a={"const": 1}), object_schema(a={"const": 0.5}, b={"const": ""})]},
            {"a": "number", "b": "string"},
        ),
        ({"$ref": "#/$defs/item", "$defs": {"item": ITEM}}, {"what": "string", "count": "integer"}),
        (
            object_schema(text={}, error={}, a={}, A={}),
            dict.fromkeys(["data.text", "data.error", "a", "data.A"], "json"),
        ),
    ],
)
def test_build_columns_maps_schema_types(schema, expected):
    assert {column.name: column.dtype for column in build_columns(schema)} == expected


def test_recursive_schema_terminates():
    columns = build_columns(object_schema(**{f"f{n}": {"$ref": "#"} for n in range(200)}))
    assert {column.dtype for column in columns} == {"json"}


def test_stdout_matches_file_output(shell, arguments, ask):
    ask()
    for flags in (arguments[:-2], (*arguments, "-o", "-")):
        assert shell("mtmd", *flags)[:2] == (0, Path("out.jsonl").read_text())
    assert sorted(path.name for path in Path().iterdir()) == ["in", "out.jsonl"]


@needs("pypdfium2")
def test_whole_flag_gives_one_answer_per_document(ask, tiny):
    Path("in/a.pdf").write_bytes(pdf_bytes("", "0 0 50 50 re f"))
    assert "7 stored" in ask("--whole", "-p", "See <__media__>. What?")[1]
    chat = mtmd.load_chat(tiny("qwen3vl")[0], precision="float32")
    reply = chat.generate("See <__media__><__media__>. What?", mtmd.pages("in/a.pdf"), max_new_tokens=8)
    last = read_lines()[-1]
    assert last["name"] == "in/a.pdf"
    assert last["text"] == reply.text
    assert last["prompt_tokens"] == reply.prompt_tokens
    assert "7 unchanged" in ask("--whole", "-p", "See <__media__>. What?")[1]
    for flags in ((), ("--whole", "--pages", 1)):
        assert "another choice of flags" in ask(*flags, "-p", "See <__media__>. What?")[1]


@needs("pypdfium2")
def test_damaged_file_has_error_row_until_repaired(ask):
    Path("in/a.pdf").write_bytes(b"%PDF-1.4 and no more")
    Path("in/00002.png").write_bytes((intact := Path("in/00002.png").read_bytes())[:200])
    Path("in/notes.txt").write_text("hello")
    for _ in range(2):
        exit_code, stderr = ask("-o", "out.csv")
        assert exit_code == 1
        assert "2 skipped, 1 of other kinds" in stderr
        assert len(read_rows("out.csv")) == 7
    causes = {row["name"]: row["error"] for row in read_rows("out.csv") if row["finish_reason"] == "error"}
    assert causes.keys() == {"in/a.pdf", "in/00002.png"}
    assert all(cause and f"skipped: {name}: {cause}" in stderr for name, cause in causes.items())
    Path("in/a.pdf").write_bytes(pdf_bytes("", ""))
    Path("in/00002.png").write_bytes(intact)
    assert "3 stored, 5 unchanged, 0 skipped" in ask("-o", "out.csv")[1]
    assert len(read_rows("out.csv")) == 8
    assert list(read_rows("out.csv")[0]) == COLUMNS[:3]


@needs("pypdfium2")
def test_failures_set_no_header_and_are_retried(ask):
    Path("in/a.pdf").write_bytes(pdf_bytes("", ""))
    assert "0 stored, 0 unchanged, 7 skipped" in ask("-p", "Why? " * 99, "-c", 50, "--pages", 9)[1]
    assert ask()[0] == 0
    assert [line["finish_reason"] for line in read_lines()] == ["length"] * 8


def test_prune_drops_only_deleted_files(shell, ask, arguments):
    shutil.copytree("in", "disk/photos")
    shell("mtmd", "ask", "disk", *arguments[1:])
    Path("in/00003.png").unlink()
    shutil.rmtree("disk")
    assert ask()[0] == 0
    assert len(read_lines()) == 12
    Path("kept").mkdir()
    Path("out.jsonl").rename("kept/out.jsonl")
    stderr = ask("--prune", "-o", "kept/out.jsonl")[1]
    assert "1 forgotten" in stderr
    assert "6 kept whose files" in stderr
    assert "in/00003.png" not in [line["name"] for line in read_lines("kept/out.jsonl")]
    assert len(read_lines("kept/out.jsonl")) == 11


def test_version_2_lines_resume_and_gain_data(ask):
    ask(*FLAGS)
    new = read_lines()
    old = (
        {k: v for k, v in line.items() if k != "data"} | {"mtmd": line["mtmd"] | {"version": 2}}
        for line in new
    )
    Path("out.jsonl").write_text("".join(json.dumps(line) + "\n" for line in old))
    assert "0 stored, 6 unchanged" in ask(*FLAGS)[1]
    assert [line["data"] for line in read_lines()] == [line["data"] for line in new]


def test_failed_retry_keeps_truncated_answer(ask):
    ask()
    before = read_lines()
    assert "6 skipped" in ask("-n", 9, "--max-image-pixels", 10)[1]
    assert read_lines() == before
