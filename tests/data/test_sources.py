"""Files as people save them give the same documents; what is ambiguous is refused."""

import gzip
import os

import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from elastic_gpt.data import batches, plain_text, rows
from elastic_gpt.data.sources import read_documents
from elastic_gpt.errors import UserError
from elastic_gpt.storage import Folder
from tests.data.corpus import as_json_lines, as_parquet, as_text, make_documents, save

DOCUMENTS = make_documents()
TEXT = as_text(DOCUMENTS)
ROWS = as_json_lines(DOCUMENTS)
HALVES = (TEXT.encode()[:999], TEXT.encode()[999:])

FORMS = {
    "clean.txt": TEXT,
    "bom.txt": TEXT.encode("utf-8-sig"),
    "crlf.txt": TEXT.replace("\n", "\r\n"),
    "cr.txt": TEXT.replace("\n", "\r"),
    "utf16.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.txt": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf32.txt": TEXT.encode("utf-32"),
    "blank lines.txt": "\n" + TEXT.replace("<|endoftext|>", " \n\n<|endoftext|>\n\t\n"),
    "inline separators.txt": "<|endoftext|>" + "<|endoftext|>".join(DOCUMENTS),
    "déjà vu [1].TXT": TEXT.rstrip(),
    "no extension": TEXT,
    "members.txt.gz": b"".join(map(gzip.compress, HALVES)) + b"\0" * 9,
    "frames.txt.zst": b"".join(map(zstandard.compress, HALVES)),
    "clean.jsonl": ROWS,
    "windows.JSONL": ROWS.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf16.ndjson": ROWS.encode("utf-16"),
    "blank lines.json": "\n" + ROWS.replace("\n", "\n \n").rstrip(),
    "joined with cat.jsonl": "".join("\ufeff" + as_json_lines([d]) for d in DOCUMENTS),
    "rows without an extension": ROWS,
    "upper field.jsonl": as_json_lines(DOCUMENTS, "TEXT"),
    "rows.JSONL.GZ": gzip.compress(ROWS.encode()),
    "rows.jsonl.zst": zstandard.compress(ROWS.encode()),
    "table.PARQUET": as_parquet(DOCUMENTS, "Text"),
    "table": as_parquet(DOCUMENTS),
}

REFUSED = [
    ("a.txt", b"one\r\ntwo\r\ncaf\xe9 noir", r"a.txt, line 3: not valid UTF-8.*--encoding"),
    ("a.txt", b"a line\n" * 50 + b"\xff", "line 51: not valid UTF-8"),
    ("a.txt", "one\né".encode()[:-1], "line 2: not valid UTF-8"),
    ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not valid UTF-16"),
    ("a.txt", "no mark".encode("utf-16-le"), "line 1.*--encoding utf-16-le"),
    ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0", "a.png.*binary file"),
    ("a.txt", b"", "corpus is empty.*a.txt"),
    ("a.txt", "\ufeff \n<|endoftext|>\n", "corpus is empty"),
    ("a.csv", "id,text\n1,hi\n", "a.csv is a table"),
    ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "a.jsonl, line 3: broken JSON"),
    ("a.json", '[{"text": "a"}]', "line 1: not a JSON object.*jq"),
    ("a.jsonl", '{"id": 1, "body": "a"}', r"line 1: .*\(found: 'id', 'body'\).*--field"),
    ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "no field 'text'"),
    ("a.jsonl", '{"text": "a", "text": "b"}', "line 1: the field 'text' appears twice"),
    ("a.jsonl", '{"text": ["a"]}', "line 1: the field 'text' holds list"),
    ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*half of a character"),
    ("a.jsonl", "[" * 100_000, "line 1: unreadable JSON"),
    ("a.parquet", as_parquet(["a"], "body"), r"a.parquet: .*\(found: 'id', 'body'\)"),
    ("a.parquet", as_parquet([1]), "holds int64"),
    ("a.parquet", as_parquet([b"\xff"]), "cannot be read as Parquet from row 1"),
    ("a.parquet", as_parquet(["a"])[:-9], "cannot be read as Parquet"),
    ("a.gz", gzip.compress(TEXT.encode())[:-9], "a.gz is cut short"),
    ("a.zst", zstandard.compress(TEXT.encode())[:-9], "a.zst is cut short"),
    ("a.gz", gzip.compress(TEXT.encode()) + b"junk", "a.gz is damaged"),
]


def read(*sources, **options):
    return list(read_documents([str(source) for source in sources], **options))


@pytest.fixture(params=["whole", "in tiny blocks"])
def either_size(request, shrink):
    if request.param != "whole":
        shrink(block=17)


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, either_size, name):
    assert read(save(tmp_path / "a földer" / name, FORMS[name])) == DOCUMENTS


@pytest.mark.parametrize(("name", "content", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_is_ambiguous_is_refused(tmp_path, either_size, name, content, message):
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, content))


PIECES = ["<|endoftext|>", "<|endof", "word", "é🙂", " ", " " * 30, "\n", "\r\n", "\r", "!"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(PIECES), max_size=60), st.integers(5, 40), st.integers(1, 30))
def test_streaming_agrees_with_reading_it_all_at_once(tmp_path, shrink, pieces, block, piece):
    shrink(block, piece)
    text = "a" + "".join(pieces)
    parts = text.replace("\r\n", "\n").replace("\r", "\n").split("<|endoftext|>")
    assert read(save(tmp_path / "a.txt", text)) == [part.strip() for part in parts if part.strip()]


@pytest.mark.parametrize("write", [as_json_lines, as_parquet])
def test_rows_are_kept_as_written_and_empty_ones_are_counted(tmp_path, capsys, write):
    document = "  one <|endoftext|> two\r\n\u2028\0"
    path = save(tmp_path / "told by its content", write([document, "", None], "body"))
    assert read(path, field="body") == [document]
    assert "skipped 2 empty or null" in capsys.readouterr().err


def test_rows_in_a_txt_file_are_text_with_a_warning(tmp_path, capsys):
    assert read(save(tmp_path / "a.txt", ROWS)) == [ROWS.strip()]
    assert "name it .jsonl" in capsys.readouterr().err


def test_a_named_encoding_does_not_garble_utf8_files(tmp_path, capsys):
    for encoding in ("cp1251", "utf-16", "utf-8"):
        save(tmp_path / f"{encoding}.txt", "ёжик".encode(encoding))
    assert read(tmp_path, encoding="windows-1251") == ["ёжик"] * 3
    assert "utf-8.txt is UTF-8" in capsys.readouterr().err
    with pytest.raises(UserError, match="--encoding klingon is not known"):
        read(tmp_path, encoding="klingon")


def test_folders_and_globs_are_sorted_and_leave_out_hidden_files(tmp_path):
    for name in ("b.txt", "a/z.txt", "c.md", ".DS_Store", ".git/config"):
        save(tmp_path / name, name)
    assert read(tmp_path) == read(tmp_path / "**") == ["a/z.txt", "b.txt", "c.md"]
    assert read(tmp_path / "c.md", tmp_path / "**/*.txt") == ["c.md", "a/z.txt", "b.txt"]


def test_urls(tmp_path, web):
    url = f"memory://{tmp_path.name}"
    Folder(url).publish("1.parquet", as_parquet(["one"]))
    Folder(url).publish("2.txt.gz", gzip.compress(b"two"))
    assert read(url) == read(f"{url}/[12].*") == ["one", "two"]
    web.files["rows.jsonl"], web.knows_ranges = ROWS.encode(), False
    assert read(f"{web.url}/rows.jsonl?download=1") == DOCUMENTS


def test_sources_that_are_not_there(tmp_path):
    with pytest.raises(UserError, match="missing does not exist"):
        read(tmp_path / "missing")
    for source in (tmp_path, tmp_path / "*.txt"):
        with pytest.raises(UserError, match="there are no files in"):
            read(source)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="is a pipe"):
        read(tmp_path / "pipe")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "a" * 2000, "a.txt has an unbroken run"),
        ("a.txt", "a" + " " * 2000 + "b", "a.txt has an unbroken run"),
        ("a.jsonl", as_json_lines(["a", "a b" * 700]), "line 2: a row may have at most"),
        ("a.parquet", as_parquet(["a", "a b" * 700]), "row 2: a row may have at most"),
    ],
    ids=["letters", "spaces", "JSON row", "Parquet row"],
)
def test_limits(tmp_path, monkeypatch, shrink, name, content, message):
    shrink()
    monkeypatch.setattr(batches, "MAX_RUN_BYTES", 1000)
    monkeypatch.setattr(plain_text, "MAX_RUN_BYTES", 1000)
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 1000)
    with pytest.raises(UserError, match=message):
        read(save(tmp_path / name, content))
