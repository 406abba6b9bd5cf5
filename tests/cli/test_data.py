"""Files as people have them, from `--data` to documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import random
import shutil
import threading
import tracemalloc
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepwell import StepwellError
from stepwell.cli.train.corpus import Corpus
from stepwell.cli.train.sources import find

DOCUMENTS = ["naïve\u2028text", "two\nlines", 'a "b", c; d\te', "007", "NA", "2020-01-01"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch, data_cache):
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def read(data, column=None, split=None):
    return ["".join(document) for document in Corpus(data, find(data, split=split), column)]


def table(separator=",", records=RECORDS):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(records[0]), delimiter=separator, lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def parquet(records=RECORDS):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), file, row_group_size=4)
    return file.getvalue()


FILES = {
    "a.jsonl": LINES.encode(),
    "a.json": json.dumps(RECORDS, indent=2).encode(),
    "a.csv": table().encode(),
    "a.tsv": table("\t").encode(),
    "a.parquet": parquet(),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("", bytes), (".gz", gzip.compress), (".bz2", bz2.compress), (".XZ", lzma.compress)],
)
def test_every_format_gives_the_same_documents(name, suffix, pack, data_cache):
    assert read(write(f"[v1] é/{name}{suffix}", pack(FILES[name]))) == DOCUMENTS
    assert not list(data_cache.glob("*"))


@pytest.mark.parametrize("name", FILES)
def test_a_missing_column_lists_those_that_are_there(name):
    with pytest.raises(StepwellError, match=r"no 'body', only 'id', 'text';.*--text-field"):
        read(write(name, FILES[name]), "body")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_same_text(encoding, newline):
    def saved(name, text):
        return read(write(name, text.replace("\n", newline).encode(encoding)))

    assert saved("a.JSONL", LINES + "\n") == DOCUMENTS
    assert saved("a.csv", "\n" + table(";") + "\n;\n") == DOCUMENTS
    assert saved("a.txt", "é\nb") == ["é\nb"]


def test_a_csv_file_may_have_one_column_and_long_cells():
    texts = ["1", "2.50", "word " * 40_000]
    assert read(write("a.csv", table(records=[{"text": text} for text in texts]))) == texts


def test_a_header_may_have_capitals_and_spaces():
    assert read(write("a.csv", 'ID, Text\n1, "a, b"\n2, c\n')) == ["a, b", "c"]


def test_other_keys_may_differ_from_line_to_line():
    lines = '{"text": "a", "id": 1}\n{"text": "b", "id": "x", "url": NaN}\n'
    assert read(write("a.jsonl", lines)) == ["a", "b"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    texts=st.lists(st.text(min_size=1, max_size=9), min_size=1, max_size=5),
    indent=st.sampled_from([None, 1]),
    between=st.sampled_from(["", " ", "\n", "\r\n\n"]),
)
def test_json_values_may_cross_lines(texts, indent, between):
    content = between.join(json.dumps({"text": t, "n": [1.5, None]}, indent=indent) for t in texts)
    assert read(write("a.jsonl", content)) == texts
    with pytest.raises(StepwellError, match=f"line {content.count(chr(10)) + 2}: this is not JSON"):
        read(write("a.jsonl", content + '\n{"text":\n'))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "cut', "line 8: this is not JSON"),
        ("a.jsonl", LINES + '{"content": "a"}', "line 7: there is no 'text' or .*, only 'content'"),
        ("a.jsonl", '{"text": null}', "line 1: 'text' is null"),
        ("a.jsonl", "3", "line 1: this is not an object"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'\n{"text": "\xe9"}', "line 2: byte 0xe9"),
        ("a.txt", b"text, then \0", "NUL bytes"),
        ("a.txt", b"line\r\n" * 9000 + b"\xe9 and more", "line 9001: byte 0xe9"),
        ("a.jsonl", LINES + '{"a": ' + "[" * 10**5 + "]" * 10**5 + "}", "line 7: .* too deeply"),
        ("a.jsonl", '{"messages": ' + "[" * 700 + "]" * 700 + "}", "line 1: .* too deeply"),
        ("a.jsonl", '{"text": ["a", "b"]}', 'holds "a"; make it a string, or a list of mes'),
        ("a.jsonl", LINES + '{"messages": []}', "line 7: the data mixes conversations and"),
        ("a.csv", "id,text\n1,one, two\n", "row 2 has more cells than the header"),
        ("a.csv", "id,text\n1,a\n2,one, two, three\n", "row 3 has more cells.*quotes"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "cannot read a.csv as csv.*double quotes"),
        ("a.tsv", 'id\ttext\n1\t"Hi," she said\n', "cannot read a.tsv as tsv.*double quotes"),
        ("a.csv", "text,text\na,b\n", "two columns named 'text'"),
        ("a.csv", "text\na\ncafé\n".encode("cp1252"), "line 3: byte 0xe9"),
        ("a.parquet", parquet()[:-9], "cannot read a.parquet as parquet.*is whole"),
        ("a.parquet", parquet([{"text": b"a"}]), "row 1: 'text' is .*make it a string"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-9], "cannot unpack a.jsonl.gz"),
        ("a.bin", parquet(), "a.bin holds NUL bytes|is not valid UTF-8"),
        ("a.txt", "abc".encode("utf-16")[:-1], "a.txt, line 1: .* is not valid UTF-16"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named(name, content, message):
    with pytest.raises(StepwellError, match=message):
        read(write(name, content))


def test_what_is_left_out_or_guessed_is_said(capsys):
    assert read(write("a.parquet", parquet([{"text": "a"}, {"text": None}]))) == ["a"]
    assert "left out 1 row with nothing to learn" in capsys.readouterr().err
    assert read(write("a.dat", table())) == read(write("a.txt", table()), "id") == [table()]
    assert capsys.readouterr().err.count("read whole as plain text") == 2


def test_a_folder_a_pattern_and_an_archive_are_read_in_order_of_names(capsys):
    files = {"b.txt": "b", "a.md": "a", "sub/c.jsonl": '{"text": "c"}', "training.md": "d"}
    for name, content in {**files, "README.md": "x", ".git/a.txt": "x", "z.py": "z"}.items():
        write(f"docs [1]/{name}", content)
    Path("docs [1]/link").symlink_to("sub")
    assert read("docs [1]") == list("abcd")
    notes = capsys.readouterr().err
    assert "no known format: docs [1]/z.py" in notes
    assert "links to folders are not followed" in notes
    Path("docs [1]/link").unlink()
    assert read("docs*/*.md") == ["a", "d"]
    assert read("**/*.py") == ["z"]
    for kind in ("zip", "gztar"):
        assert read(shutil.make_archive("all", kind, "docs [1]")) == list("abcd")
    with pytest.raises(StepwellError, match="pictures has no file that ends in"):
        read(str(Path(write("pictures/a.png", "x")).parent))


def test_a_folder_of_splits_gives_one_of_them(capsys):
    for split in ("train", "test"):
        write(f"files/{split}.csv", f"text\n{split}\n")
    parts = {split: datasets.Dataset.from_dict({"text": [split]}) for split in ("train", "test")}
    datasets.DatasetDict(parts).save_to_disk("saved")
    for folder in ("files", "saved"):
        assert (read(folder), read(folder, split="test")) == (["train"], ["test"])
        assert f"not in the split 'train': {folder}/test" in capsys.readouterr().err
        with pytest.raises(StepwellError, match="no split 'dev', only 'test', 'train'"):
            read(folder, split="dev")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl", "a.csv", "a.parquet"])
def test_a_large_file_is_never_in_memory_whole(name):
    generator = random.Random(0)
    records = [{"text": generator.randbytes(1000).hex()} for _ in range(10_000)]  # 20 MB
    if name == "a.parquet":
        pq.write_table(pa.Table.from_pylist(records), name)
    else:
        write(
            name, table(records=records) if "csv" in name else "\n".join(map(json.dumps, records))
        )
    before, in_arrow = pa.total_allocated_bytes(), 0
    tracemalloc.start()
    try:
        for _ in (block for document in Corpus(name, find(name)) for block in document):
            in_arrow = max(in_arrow, pa.total_allocated_bytes() - before)
        in_python = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert in_arrow + in_python < 12e6


@pytest.mark.skipif(os.name != "posix", reason="needs a named pipe")
def test_text_may_come_through_a_pipe():
    os.mkfifo("pipe")
    threading.Thread(target=write, args=("pipe", "hello"), daemon=True).start()
    assert read("pipe") == ["hello"]


def test_the_command_gives_one_result_from_every_kind_of_data(cli):
    for name, content in FILES.items():
        write(name, content)
    write("a.jsonl.gz", gzip.compress(FILES["a.jsonl"], mtime=0))
    for index, document in enumerate(DOCUMENTS):
        write(f"docs/{index}.txt", document)
    results = set()
    for data in ("a.csv", "a.parquet", "a.jsonl.gz", "docs"):
        small = "--steps", 1, "--seq-len", 16, "--sample-tokens", 0, "--json", "--overwrite"
        code, out, err = cli("train", "--data", data, *small)
        assert code == 0, err
        results.add(out)
    assert len(results) == 1
    code, _, err = cli("train", "--data", "a.csv", "--text-field", "body")
    assert (code, "only 'id', 'text'" in err) == (1, True)
