"""Forged and absurd checkpoints. Every command ends soon, with a result or a `CheckpointError`.

FUZZ_CASES sets how many seeded cases each kind of checkpoint gets.
"""

import collections
import copy
import io
import json
import os
import pickle
import random
import shutil
import signal
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from safetensors.torch import load_file, save_file
from support import assert_same_bits, llama

import stepwell
from stepwell import CheckpointError, Checkpoints
from stepwell.checkpoint.format.pickles import load_archive
from stepwell.checkpoint.format.values import read_all

pytestmark = pytest.mark.filterwarnings("ignore")
CASES = int(os.environ.get("FUZZ_CASES", 25))
JUNK = [
    *(None, True, -1, 0, 1, 3, 2**31, 2**62, 10**30, 0.5, "", "F16", "$tensor", "\0", "\ud800"),
    *("../outside", "/outside", "a/../../outside", [], [0], [2**40, 2**40], [[]], {}, {"$set": 1}),
]


@contextmanager
def within(seconds):
    """Not a measure of speed: it turns a hang into a failure."""
    earlier = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("it does not end"))
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)


def built():
    model = llama(num_hidden_layers=1).bfloat16()
    recipe = {"optimizer": {"ema_decay": 0.9, "backend": "reference"}}
    return {"model": model, "stepper": stepwell.Stepper(model, recipe)}


def rehash(folder):
    """As a forger would, by the format's documentation."""
    path = folder / "manifest.json"
    manifest = json.loads(path.read_text())
    with suppress(TypeError, AttributeError, KeyError):
        for name, record in manifest["files"].items():
            with suppress(OSError, ValueError):
                data = (folder / name).read_bytes()
                record |= {"size": len(data), "xxh3_128": xxhash.xxh3_128_hexdigest(data)}
    raw = json.dumps({"hash": 0, **manifest} | {"hash": "0" * 32}, indent=2).encode()
    path.write_bytes(raw[:13] + xxhash.xxh3_128_hexdigest(raw[45:]).encode() + raw[45:])


def in_shards(folder, stem):
    """Two ranks' shards and their index in place of one file, by the format's documentation."""
    tensors, index = load_file(folder / f"{stem}.safetensors"), {}
    halves = [{k: t.chunk(2)[r].clone() for k, t in tensors.items() if t.dim()} for r in (0, 1)]
    halves[0] |= {key: tensor for key, tensor in tensors.items() if not tensor.dim()}
    for key, tensor in tensors.items():
        code = {torch.float32: "F32", torch.int16: "I16", torch.bfloat16: "BF16"}[tensor.dtype]
        stacks, top = [], 0
        for rank, half in enumerate(each[key] for each in halves if key in each):
            stacks.append([rank, [top, *[0] * half.dim()][: half.dim()], half.shape, None, 1, 0])
            top += len(half) if half.dim() else 0
        index[key] = {"shape": tensor.shape, "dtype": code, "stacks": stacks}
    manifest = json.loads((folder / "manifest.json").read_text())
    del manifest["files"][f"{stem}.safetensors"]
    (folder / f"{stem}.safetensors").unlink()
    (folder / "shards" / stem).parent.mkdir(parents=True)
    (folder / f"shards/{stem}.json").write_text(json.dumps(index))
    manifest["files"][f"shards/{stem}.json"] = {}
    for rank, half in enumerate(halves):
        save_file(half, folder / (name := f"shards/{stem}.rank{rank}.safetensors"))
        manifest["files"][name] = {}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    rehash(folder)


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    top, state = tmp_path_factory.mktemp("seeds"), built()
    model, stepper, tokens = state["model"], state["stepper"], torch.arange(8)[None]
    stepper.backward(model(tokens, labels=tokens).loss)
    stepper.step()
    for name in ("native", "sharded"):
        with Checkpoints(top / name, state, keep_best=stepwell.Best("loss")) as checkpoints:
            checkpoints.save(1, {"loss": 2})
    in_shards(top / "sharded/checkpoint-1", "state/stepper")
    weights, moments = dict(model.state_dict()), stepper.optimizer.state_dict()
    folders = {name: top / name / "checkpoint-1" for name in KINDS[2:]}
    model.save_pretrained(folders["trainer"], max_shard_size=2000)
    torch.save(stepper.optimizer.torch_state_dict(), folders["trainer"] / "optimizer.pt")
    generators = {"python": random.getstate(), "numpy": np.random.get_state()}
    torch.save({**generators, "cpu": torch.get_rng_state()}, folders["trainer"] / "rng_state.pth")
    shutil.copy(top / "native/checkpoint-1/trainer_state.json", folders["trainer"])
    dcp.save({"model": weights}, checkpoint_id=folders["distributed"])
    folders["old"].mkdir(parents=True)
    torch.save(weights, folders["old"] / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    (top / "lightning").mkdir()
    content = {"pytorch-lightning_version": "2", "global_step": 1, "optimizer_states": [moments]}
    torch.save({**content, "state_dict": weights}, top / "lightning/last.ckpt")
    (tag := folders["zero"] / "global_step1").mkdir(parents=True)
    (folders["zero"] / "latest").write_text(tag.name)
    shapes = [{name: tensor.shape for name, tensor in weights.items()}]
    torch.save(
        {"module": weights, "param_shapes": shapes, "global_steps": 1},
        tag / "mp_rank_00_model_states.pt",
    )
    flat = torch.cat([tensor.flatten().float() for tensor in weights.values()])
    for rank, part in enumerate(flat.chunk(2)):
        own = {"partition_count": [2], "single_partition_of_fp32_groups": [part.clone()]}
        torch.save(
            {"optimizer_state_dict": own}, tag / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        )
    return top


KINDS = "native", "sharded", "trainer", "distributed", "old", "lightning", "zero"


def mutated(data, rng):
    """With one value somewhere replaced, dropped or renamed, or one key given another's value."""
    if not (isinstance(data, dict | list) and data) or rng.random() < 0.08:
        if type(data) is int and rng.random() < 0.5:
            return data + rng.choice([-1, 1, data, 2**33])
        return copy.deepcopy(rng.choice(JUNK))
    data = copy.copy(data)
    key, other = rng.choices(list(data) if isinstance(data, dict) else range(len(data)), k=2)
    if (chance := rng.random()) < 0.08:
        del data[key]
    elif chance < 0.16 and isinstance(data, dict):
        data[rng.choice([each for each in JUNK if isinstance(each, str)])] = data.pop(key)
    else:
        data[key] = data[other] if chance < 0.24 else mutated(data[key], rng)
    return data


def scrambled(raw, rng):
    data = bytearray(raw)
    for _ in range(rng.choice([1, 1, 3])):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([1, 1, 1, 4])] = rng.choice([rng.randbytes(1), b"\xff" * 4, b""])
    return bytes(data)


def forge(path, rng):
    raw = path.read_bytes()
    if path.suffix == ".json":
        data = mutated(json.loads(raw), rng)
        raw = json.dumps(
            data if path.name != "manifest.json" or type(data) is dict else {}
        ).encode()
    elif path.suffix == ".safetensors":
        end = 8 + int.from_bytes(raw[:8], "little")
        header = json.dumps(mutated(json.loads(raw[8:end]), rng)).encode()
        raw = len(header).to_bytes(8, "little") + header + raw[end:]
    elif path.suffix == ".distcp" or not zipfile.is_zipfile(path):
        raw = scrambled(raw[:6000], rng) + raw[6000:]
    elif rng.random() < 0.5:
        torch.save(mutated(torch.load(path, weights_only=False), rng), path)
        return
    else:
        with zipfile.ZipFile(io.BytesIO(raw)) as old, zipfile.ZipFile(path, "w") as new:
            for name in old.namelist():
                is_index = name.endswith("data.pkl")
                new.writestr(name, scrambled(old.read(name), rng) if is_index else old.read(name))
        return
    path.write_bytes(raw)


def commands(run, out):
    state = built()
    yield lambda: stepwell.inspect_checkpoints(run)
    yield lambda: stepwell.verify_checkpoints(run, finite=True)
    yield lambda: stepwell.prune_checkpoints(run, 1, foreign=True, dry_run=True)
    yield lambda: stepwell.read_log(run)
    exports = {}, {"dtype": torch.float32}, {"ema": True}, {"to": "trainer"}, {"best": True}
    for number, options in enumerate(exports):
        yield lambda n=number, o=options: stepwell.export_checkpoint(run, out / str(n), **o)
    for weights_only in (True, False):
        yield lambda w=weights_only: Checkpoints(out / "new", state).resume(run, weights_only=w)


@pytest.mark.parametrize("kind", KINDS)
def test_a_forged_checkpoint_gives_a_result_or_our_error(seeds, kind, tmp_path):
    assert not any(stepwell.verify_checkpoints(seeds / kind, finite=True).values())
    Checkpoints(tmp_path, state := built()).resume(seeds / kind, weights_only=True)
    expected = load_file(seeds / "native/checkpoint-1/model.safetensors")
    assert_same_bits({name: state["model"].state_dict()[name] for name in expected}, expected)
    for seed in range(CASES):
        rng, run = random.Random(seed), shutil.copytree(seeds / kind, tmp_path / "in/run")
        forge(path := rng.choice(sorted(filter(Path.is_file, run.rglob("*")))), rng)
        if (run / "checkpoint-1/manifest.json").exists():
            rehash(run / "checkpoint-1")
        for number, command in enumerate(commands(run, tmp_path / "in/out")):
            try:
                with within(20), suppress(CheckpointError):
                    command()
            except BaseException as error:
                error.add_note(f"seed {seed}, command {number}, forged {path.relative_to(run)}")
                raise
        assert {each.name for each in tmp_path.glob("in/*")} <= {"run", "out"}
        assert all(each.name.isdigit() for each in tmp_path.glob("in/out/*"))
        shutil.rmtree(tmp_path / "in")


def doubled(kind, depth=40):
    nested = kind([1])
    for _ in range(depth):
        nested = kind([nested, nested])
    return nested


@pytest.mark.parametrize(
    "index",
    [
        pickle.dumps({"extra": doubled(list)}, 2),
        b"\x80\x02}" + pickle.dumps(doubled(tuple), 2)[2:-1] + b"K\x01s.",
        b"\x80\x02})" + b"\x85" * 300_000 + b"K\x01s.",
        b"\x80\x02}r\xff\xff\xff\x7f.",
        b"\x80\x05\x96" + (2**36).to_bytes(8, "little") + b".",
        b"\x80\x02cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
        b"\x80\x02cos\nmkdir\nX\x07\x00\x00\x00outside\x85R.",
        b"\x80\x02ccollections\nCounter\nN}X\x04\x00\x00\x00copyNs\x86b.",
    ],
    ids=["lists", "key", "deep key", "memo", "bytearray", "zeros", "code", "patch"],
)
def test_a_small_pickle_cannot_take_for_ever_or_change_anything(tmp_path, monkeypatch, index):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", index)
    with within(20):
        (info,) = stepwell.inspect_checkpoints(tmp_path)
    assert "pytorch_model.bin" in info.problem
    assert (Path("outside").exists(), collections.Counter("a").copy()) == (False, {"a": 1})


@pytest.mark.parametrize("form", ["zip", "deflated", "old"])
def test_the_unpickler_reads_what_torch_does(tmp_path, form):
    base = torch.arange(24.0).view(2, 3, 4)
    (marked := torch.nn.Parameter(base[1])).note = "kept apart"
    data = {
        "views": [base, base.permute(2, 0, 1), base[1, :, 1:3], base[0, 0, 0], base[:0], marked],
        "others": [torch.ones(1).expand(3, 2), base.to(torch.bfloat16), base > 3],
        "numpy": (np.arange(6, dtype="i2").reshape(2, 3).T, np.float32(0.5), np.zeros(0)),
        "plain": [{1, 2}, b"\xff", b"", torch.Size([2]), torch.int8, collections.Counter("aab")],
    }
    torch.save(data, path := tmp_path / "file", _use_new_zipfile_serialization=form != "old")
    if form == "deflated":
        with (
            zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old,
            zipfile.ZipFile(path, "w") as new,
        ):
            for name in old.namelist():
                new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    expected = torch.load(path, weights_only=False)
    expected["views"][-1] = expected["views"][-1].detach()
    assert_same_bits(read_all(load_archive(path)), expected)


def test_an_expanded_tensor_cannot_fill_the_disk(tmp_path):
    torch.save({"weight": torch.ones(1).expand(2**20, 2**20)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="outside its storage"):
        stepwell.export_checkpoint(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("kind", ["native", "trainer"])
def test_a_link_cannot_bring_the_users_own_file_into_an_export(seeds, tmp_path, kind):
    (tmp_path / "secret").write_text("{}")
    run = shutil.copytree(seeds / kind, tmp_path / "run")
    (run / "checkpoint-1/tokenizer.json").symlink_to(tmp_path / "secret")
    with pytest.raises(CheckpointError, match="links to a file outside"):
        stepwell.export_checkpoint(run, tmp_path / "out")


def test_the_links_of_the_hubs_cache_are_followed(seeds, tmp_path):
    shutil.copytree(seeds / "trainer/checkpoint-1", tmp_path / "blobs")
    (folder := tmp_path / "snapshots/main").mkdir(parents=True)
    for blob in (tmp_path / "blobs").iterdir():
        (folder / blob.name).symlink_to(f"../../blobs/{blob.name}")
    assert tmp_path / "out/config.json" in stepwell.export_checkpoint(folder, tmp_path / "out")


@pytest.mark.parametrize("kind", ["native", "trainer", "distributed"])
def test_a_pipe_in_place_of_any_file_is_not_waited_for(seeds, tmp_path, kind):
    run = shutil.copytree(seeds / kind, tmp_path / "run")
    for number, path in enumerate(sorted(filter(Path.is_file, run.rglob("*")))):
        path.rename(tmp_path / "aside")
        os.mkfifo(path)
        for command in commands(run, tmp_path / str(number)):
            with within(20), suppress(CheckpointError):
                command()
        (tmp_path / "aside").replace(path)
    assert not any(stepwell.verify_checkpoints(run).values())
