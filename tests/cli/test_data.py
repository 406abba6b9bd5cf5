import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from stepwell import StepwellError
from stepwell.cli.train.corpus import read_documents
from stepwell.cli.train.engines import Engine, World
from stepwell.cli.train.loader import Loader
from stepwell.cli.train.tokens import IGNORED, split

DOCUMENTS = ["naïve\u2028text", "two\nlines"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(DOCUMENTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents(tmp_path / name, "text")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_ends_give_the_same_text(tmp_path, encoding, newline):
    assert (
        read(tmp_path, "a.JSONL", (LINES + "\n").replace("\n", newline).encode(encoding))
        == DOCUMENTS
    )
    assert read(tmp_path, "a.txt", f"é{newline}b".encode(encoding)) == ["é\nb"]


def test_a_json_list_will_do(tmp_path):
    assert read(tmp_path, "a.json", json.dumps(RECORDS, indent=2)) == DOCUMENTS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + '\n{"text": "cut', "line 4: this is not JSON"),
        (LINES + '{"content": "a"}', "line 3: there is no 'text', only 'content'.*--text-field"),
        ('{"text": null}', "line 1: 'text' is null"),
        ("3", "line 1: this is not an object"),
        ('{"text": "\\ud800"}', "surrogate"),
        ('{"text": ""}', "has no text"),
        (b'\n{"text": "\xe9"}', "line 2: byte 0xe9"),
        ('{"text": "a"}'.encode("utf-16-le"), "NUL bytes"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    with pytest.raises(StepwellError, match=message):
        read(tmp_path, "a.jsonl", content)


@given(count=st.integers(40, 400), length=st.integers(2, 70))
def test_each_token_is_a_target_once_on_one_side_of_the_split(count, length):
    training, held_out = split(torch.arange(count), length)
    targets = torch.cat([training, held_out])[:, 1:].flatten()
    assert targets[targets != IGNORED].tolist() == [
        t for t in range(1, count) if t != held_out[0, 0]
    ]
    assert training.max() < held_out[0, 0]


@given(stops=st.sets(st.integers(0, 11)))
def test_the_order_is_the_same_wherever_the_loader_is_rebuilt(stops):
    def new_loader():
        alone = World(Engine.local, torch.device("cpu"))
        return Loader(torch.arange(64)[:, None], 6, 0, None, alone)

    def ids(stops):
        loader, seen = new_loader(), []
        for step in range(12):
            if step in stops:
                state, loader = loader.state_dict(), new_loader()
                loader.load_state_dict(state)
            seen += torch.cat(loader.window(2)).flatten().tolist()
        return seen

    seen = ids(stops)
    assert seen == ids(())
    assert sorted(seen[:64]) == sorted(seen[64:]) == list(range(64))
    assert seen[:64] != seen[64:]
