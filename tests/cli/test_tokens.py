"""From documents to batches: the sequences, their order, the cache and released runs."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
import xxhash
from hypothesis import given
from hypothesis import strategies as st

from stepwell import StepwellError
from stepwell.cli.train import cache
from stepwell.cli.train.corpus import Corpus
from stepwell.cli.train.resuming import TrainingData
from stepwell.cli.train.sources import find
from stepwell.cli.train.tokens import IGNORED, Packed, Summary


def marking_tokenizer():
    """It starts each text with a mark, as SentencePiece does, so it shows where texts are cut."""
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    core.normalizer = tokenizers.normalizers.Prepend("_")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<0x00>")


def released_data(name):
    lines = [f"{n} squared is {n * n},  naïvely" for n in range(9000)]
    if name == "a.txt":
        return "\r\n".join(lines).encode("utf-16")
    texts = [*lines[:300], " ", "2020-01-01", "\r\n".join(lines[:3000]), *lines[:300]]
    records = ({"text": text, f"key{n}": n} for n, text in enumerate(texts))
    return "\n\n".join(map(json.dumps, records)).encode("utf-8-sig")


def tokens_of(path, tokenizer=None, column=None):
    corpus = Corpus(str(path), find(str(path)), column)
    return cache.tokens_of(corpus, tokenizer or marking_tokenizer())


@pytest.mark.parametrize(
    ("name", "tokens", "batches"),
    [
        ("a.txt", "7673d9119cd4dcc0", "b84aa4effed6bfd5"),
        ("a.jsonl", "75fd2f355dd98dc3", "19fb6e3c989e825b"),
    ],
)
def test_a_run_of_the_first_release_goes_on_with_the_same_batches(tmp_path, name, tokens, batches):
    """The state, and the hash of the batches after it, were recorded from commit ca55e62."""
    identity = {"--model": None, "--seed": 7, "--seq-len": 64}
    identity["--data or --tokenizer"] = f"tokens that hash to {tokens}"
    (tmp_path / name).write_bytes(released_data(name))
    with tokens_of(tmp_path / name) as stream:
        training, held_out = Packed(stream, len(stream), 64).split()
        assert Summary.of(training).digest == tokens
        loader = TrainingData(training, 200, 7, identity)
        loader.load_state_dict({"epoch": 0, "position": 600, "identity": identity})
        seen = []
        for window in islice(loader.windows(3), 20):  # the record is rank 1's half of each batch
            halves = [batch["labels"][100:].int() for batch in window]
            seen += [half if len(half) else torch.full((1, 64), IGNORED).int() for half in halves]
        seen += held_out.scan()
    assert xxhash.xxh3_64_hexdigest(torch.cat(seen).numpy().tobytes()) == batches


@given(count=st.integers(40, 400), length=st.integers(2, 70))
def test_each_token_is_a_target_once_on_one_side_of_the_split(count, length):
    sequences, rest = Packed(torch.arange(count), count, length).split()
    training, held_out = (
        torch.stack([each[row] for row in range(len(each))]) for each in (sequences, rest)
    )
    targets = torch.cat([training, held_out])[:, 1:].flatten()
    assert targets[targets != IGNORED].tolist() == [
        t for t in range(1, count) if t != held_out[0, 0]
    ]
    assert training.max() < held_out[0, 0]
    assert torch.equal(torch.cat(list(sequences.scan())), training)


@pytest.fixture
def cached(monkeypatch, data_cache):
    monkeypatch.setattr(cache, "_SMALLEST_CACHED", 0)
    return data_cache


def test_cached_tokens_serve_only_the_same_bytes_column_and_tokenizer(tmp_path, cached, capsys):
    path = tmp_path / "a.jsonl"

    def read(*arguments):
        with tokens_of(path, *arguments) as stream:
            return bytes(stream[:].tolist()), "tokenising" in capsys.readouterr().err

    path.write_text('{"text": "ab", "other": "cd"}')
    assert [read(), read()] == [(b"_ab\0", True), (b"_ab\0", False)]
    assert read(None, "other") == (b"_cd\0", True)
    plain = marking_tokenizer()
    plain.backend_tokenizer.normalizer = None
    assert read(plain) == (b"ab\0", True)
    before = path.stat()
    path.write_text('{"text": "xy", "other": "cd"}')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read() == (b"_xy\0", True)


def test_a_bad_record_leaves_no_tokens_in_the_cache(tmp_path, cached):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "a " * 2**17}) + "\n{")
    with pytest.raises(StepwellError, match="line 2"), tokens_of(tmp_path / "a.jsonl"):
        pass
    assert {path.suffix for path in cached.iterdir()} <= {".lock"}


def test_a_cache_that_cannot_be_written_is_named(tmp_path, cached):
    cached.write_text("a file")
    with pytest.raises(StepwellError, match="set HF_DATASETS_CACHE"), tokens_of(cached):
        pass


def test_a_run_on_cached_tokens_resumes_exactly_unless_the_data_has_changed(cli, cached):
    Path("a.csv").write_text("text\n" + "".join(f"line {n}\n" for n in range(20)))
    Path("r.yaml").write_text("optimizer: {lr: 1e-3}")

    def train(out, steps):
        small = "--seq-len", 16, "--batch-size", 4, "--sample-tokens", 0, "--recipe", "r.yaml"
        return cli("train", "--data", "a.csv", "--out", out, "--steps", steps, *small)

    assert [train(*run)[0] for run in (("whole", 5), ("parts", 2), ("parts", 5))] == [0, 0, 0]
    whole, parts = (Path(out, "checkpoint-5/model.safetensors") for out in ("whole", "parts"))
    assert whole.read_bytes() == parts.read_bytes()
    assert len(list(cached.glob("*.tokens"))) == 1
    Path("a.csv").write_text(Path("a.csv").read_text().replace("line 3", "lime 3"))
    code, _, err = train("parts", 6)
    assert (code, "another --data" in err) == (1, True)
