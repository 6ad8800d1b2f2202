"""Text as people save it: every form gives the documents of the clean files."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zipfile

import pyarrow
import pytest
from pyarrow import parquet

from lengthwise import UserError, jobs
from lengthwise.data.text.documents import TextFiles, Texts
from lengthwise.data.text.fields import Reading
from lengthwise.data.text_data import TextData, prepare
from tests import small

DOCUMENTS = [small.prose(0, 40), 'She said, "no; never"\n\nand\tleft | \u2028.', "</s> 🙂, then"]
ROWS = [{"id": f"d{n}", "text": text} for n, text in enumerate(DOCUMENTS)]


def jsonl(rows=ROWS, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def table(rows=ROWS, **options):
    file = io.StringIO()
    writer = csv.DictWriter(file, rows[0], lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def columns(rows=ROWS):
    parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=2)
    return file.getvalue()


def named(name):
    return [{"n": n, name: text} for n, text in enumerate(DOCUMENTS)]


def read(path, **reading):
    found = []
    for piece in TextFiles.find([path], Reading(**reading)).pieces(100):
        found.append(piece.text if piece.first else found.pop() + piece.text)
    return found


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


ENCODINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}
COMPRESSIONS = {
    ".GZ": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda raw: pyarrow.compress(raw, "zstd", asbytes=True),
    ".gz": bytes,  # unpacked by a browser
}
TEXT_FORMS = {
    "a.jsonl": jsonl(),
    "raw.NDJSON": jsonl(ensure_ascii=False),
    "blank-lines.jsonl": "\n" + jsonl().replace("\n", "\n  \n"),
    "upper.jsonl": jsonl(named("TEXT")),
    "only-string.jsonl": jsonl(named("story")),
    "bare.jsonl": jsonl(DOCUMENTS),
    "joined.jsonl": jsonl(ROWS[:1]) + "\ufeff" + jsonl(ROWS[1:]),
    "escaped-crlf.jsonl": jsonl(text.replace("\n", "\r\n") for text in DOCUMENTS),
    "lines.json": jsonl(),
    "array.json": json.dumps(ROWS, indent=2),
    "a.CSV": table(),
    "semicolons.csv": table(delimiter=";"),
    "excel.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": "\n" + table(named(" Content"), quoting=csv.QUOTE_ALL) + "\n\n",
    "one-column.csv": table([{"Text": text} for text in DOCUMENTS], delimiter=";"),
    "spaced.csv": re.sub(r"(?m)^(id|d\d),", r"\1, ", table()),
    "a.tsv": table(delimiter="\t"),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_records_in_any_encoding(name, tmp_path):
    for encode in ENCODINGS.values():
        path = save(tmp_path / name, encode(TEXT_FORMS[name]))
        assert read(path) == DOCUMENTS
        assert TextFiles.find([path]).fingerprint == Texts(DOCUMENTS).fingerprint


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_folder_of_text(encoding, tmp_path):
    for name, text in zip(["a.md", "B.TXT", "c/deep"], DOCUMENTS, strict=True):
        save(tmp_path / name, ENCODINGS[encoding](text))
    for stray in (".DS_Store", "Thumbs.db", "__MACOSX/a", "c/.git/index"):
        save(tmp_path / stray, b"\0\1")
    (tmp_path / "c" / "up").symlink_to(tmp_path)
    assert read(tmp_path) == DOCUMENTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_without_its_mark_takes_the_setting_that_the_refusal_names(encoding, tmp_path):
    path = save(tmp_path / "a.txt", DOCUMENTS[0].encode(encoding))
    with pytest.raises(UserError, match=f"`data.encoding={encoding}`"):
        read(path)
    assert read(path, encoding=encoding) == DOCUMENTS[:1]


@pytest.mark.parametrize("text", ["The cat", "一二\n三", "a\u2000b c"])
@pytest.mark.parametrize(
    ("right", "wrong"), [("utf-16-le", "UTF-16BE"), ("utf-16-be", "utf_16_le")]
)
def test_utf_16_in_the_wrong_byte_order_is_refused(text, right, wrong, tmp_path):
    text += " and more"
    path = save(tmp_path / "a.txt", text.encode(right))
    with pytest.raises(UserError, match=f"byte order is that of {right}"):
        read(path, encoding=wrong)
    assert read(path, encoding=right) == [text]


@pytest.mark.parametrize("suffix", ["", *COMPRESSIONS])
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.CSV", "a.Parquet"])
def test_compressed_files(name, suffix, tmp_path):
    forms = {"a.txt": DOCUMENTS[0].encode(), "a.Parquet": columns(named("Text"))}
    raw = COMPRESSIONS.get(suffix, bytes)(forms.get(name) or TEXT_FORMS[name].encode())
    path = save(tmp_path / (name + suffix), raw)
    assert read(path) == DOCUMENTS[: 1 if name == "a.txt" else None]
    if suffix not in ("", ".gz"):
        with pytest.raises(UserError, match="damaged or cut short"):
            read(save(path, raw[:-20]))


def test_globs(tmp_path):
    home = tmp_path / "books [old]"
    for name, text in zip(["a.txt", "b/c.txt", "d.md"], DOCUMENTS, strict=True):
        save(home / name, text)
    save(home / ".hidden.txt", b"\0")
    assert read(home / "**/*.txt") == DOCUMENTS[:2]
    assert read(home / "*") == read(home) == DOCUMENTS
    with pytest.raises(UserError, match="No file matches"):
        read(home / "*.csv")


def test_a_glob_enters_linked_folders_but_does_not_go_round(tmp_path):
    for name, text in zip(["data/a.txt", "far/b/c.txt", "other/d.txt"], DOCUMENTS, strict=True):
        save(tmp_path / name, text)
    links = {"data/link": "far", "far/b/on": "other", "far/back": "data", "data/up": "."}
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    assert read(tmp_path / "data/**/*.txt") == read(tmp_path / "data") == DOCUMENTS
    assert read(tmp_path / "data/**.txt") == DOCUMENTS[:1]


def test_a_header_with_several_delimiters(tmp_path):
    assert read(save(tmp_path / "a.csv", "id;text;Preis, EUR\n1;a, b;2,5")) == ["a, b"]
    with pytest.raises(UserError, match="first line such as sep="):
        read(save(tmp_path / "a.csv", "text,a|b\nx,y"))
    assert read(save(tmp_path / "a.csv", "sep=,\ntext,a|b\nx,y")) == ["x"]


def test_an_encoding_is_for_the_files_that_need_it(tmp_path):
    save(tmp_path / "a.txt", "one\n“café”".encode("cp1252"))
    save(tmp_path / "b.txt", "naïve")
    with pytest.raises(UserError, match=r"a.txt, line 2, is not utf-8 .*`data.encoding="):
        read(tmp_path)
    assert read(tmp_path, encoding="cp1252") == ["one\n“café”", "naïve"]
    with pytest.raises(ValueError, match="no encoding 'zip'"):
        TextData(encoding="zip")


@pytest.mark.parametrize(
    ("name", "write"), [("a.jsonl", jsonl), ("a.csv", table), ("a.pq", columns)]
)
@pytest.mark.parametrize("names", [("question", "answer"), ("text", "Content"), ("text", "TEXT")])
def test_two_text_columns_take_a_choice(name, write, names, tmp_path):
    path = save(tmp_path / name, write([dict(zip(names, "xy", strict=True))]))
    with pytest.raises(UserError, match=rf"{name}.*{names[1]}.*`data.column=NAME"):
        read(path)
    assert read(path, column=names[1]) == ["y"]
    with pytest.raises(UserError, match="has no column 'txt'"):
        read(path, column="txt")


def packed(write):
    write(file := io.BytesIO())
    return file.getvalue()


def _tar(file):
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("a.txt"))


def _zip(file):
    with zipfile.ZipFile(file, "w") as folder:
        folder.writestr("a.txt", "one")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "one\ntwo".encode("utf-16")[:-1], "line 2, is not utf-16"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0", "is a binary file"),
        ("a.bin", b"\0\1\2\3binary", "is a binary file"),
        ("a.txt", "one\ntwo\0", "line 2, is not utf-8 text or contains a NUL"),
        ("a.tar.gz", packed(_tar), "is an archive"),
        ("a.docx", packed(_zip), "is an archive"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b', "line 3, is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "line 2, has no column 'text'"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "line 1, does not show"),
        ("a.jsonl", '{"text": 7}', "line 1, has 7"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1, contains half"),
        ("a.json", '[\n"a",\n"b"\n"c"]', "line 4, is not valid JSON"),
        ("a.json", "[" * 100_000, "line 1, is not valid JSON"),
        ("a.csv", "no header\nsecond", "line 1, does not show"),
        ("a.csv", 'id,text\n1,"two\nlines"\n2,so, then', "line 4, has 3 fields"),
        ("a.csv", 'id,text\n1,"never closed\n2,b', "line 2, is not valid CSV"),
        ("a.parquet", columns()[:-9], "is not a whole Parquet file"),
        ("a.parquet", columns([{"text": 1}]), "row 1, has 1"),
        ("a.arrow", b"", "is not a whole Arrow stream"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_is_named(name, content, message, tmp_path):
    save(tmp_path / "fine.txt", "text")
    with pytest.raises(UserError, match=f"{re.escape(name)},? {message}"):
        read(save(tmp_path / name, content).parent)


def test_empty_documents_are_counted(tmp_path, capsys):
    save(tmp_path / "b.txt", "")
    with pytest.raises(UserError, match="no text"):
        read(tmp_path)
    save(tmp_path / "a.jsonl", jsonl({"text": text} for text in ["one", None, "", "two"]))
    assert read(tmp_path) == ["one", "two"]
    assert re.search(r"as empty: 3\. The first is .*a.jsonl, line 2\.", capsys.readouterr().err)


def test_where_documents_end_is_part_of_the_fingerprint():
    assert len({Texts(parts).fingerprint for parts in (["ab"], ["a", "b"], ["a\0b"])}) == 3


def test_a_file_that_changes_while_it_is_read_is_not_cached(tmp_path):
    text = TextFiles.find([path := save(tmp_path / "a.txt", "one")])
    os.utime(save(path, "two"), ns=(0, 0))
    with pytest.raises(UserError, match="changed while"):
        list(text.pieces())


def test_records_share_the_tokens_of_the_clean_files(corpus, text_run, tmp_path):
    rows = [{"title": "T", "story": small.prose(n)} for n in range(3)]
    path = save(tmp_path / "a.csv.gz", gzip.compress(table(rows, delimiter=";").encode("utf-16")))
    clean, other = (
        prepare(TextData(vocab_size=300, **data)).training.shards.folder
        for data in ({"paths": str(corpus)}, {"paths": str(path), "column": "Story"})
    )
    assert clean == other

    def values(data, **changes):
        options = {"lengths": [16], "limit": 2, "out": tmp_path / "scores"}
        return [s.value for s in jobs.evaluate(text_run, data=data, changes=changes, **options)]

    with pytest.raises(UserError, match="`column=NAME"):
        values(path)
    assert values(path, column="story") == values(corpus)


@pytest.mark.parametrize("named", [None, "cp1252", "shift_jis"])
@pytest.mark.parametrize(
    "text", ["£5", "ÃÂ©§§§ ☃\x01", "# coding: latin-1\né", "漢字" * 2**17 + "é"], ids=len
)
def test_valid_utf_8_is_never_taken_for_anything_else(text, named, tmp_path):
    assert read(save(tmp_path / "a.txt", text), encoding=named) == [text]


@pytest.mark.parametrize("suffix", COMPRESSIONS)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(encoding, suffix, tmp_path):
    text = "word " * 2**17 + "café"
    path = save(tmp_path / f"a.txt{suffix}", COMPRESSIONS[suffix](text.encode(encoding)))
    assert read(path, encoding="cp1252") == [text]


def test_damage_late_in_utf_8_is_not_read_in_the_named_encoding(tmp_path):
    path = save(tmp_path / "a.txt", ("café\n" + "word " * 2**17).encode() + b"\xe9")
    with pytest.raises(UserError, match="line 2, is not utf-8"):
        read(path, encoding="cp1252")
