"""What is saved comes back, bit for bit."""

import collections
import json
import math
import random
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import DTYPES, TinyModel, assert_same_bits, python, run, snapshot
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchdata.stateful_dataloader import StatefulDataLoader

import stepwell
from stepwell import CheckpointError, Checkpoints, StepwellWarning
from stepwell.checkpoint.format.tensors import DTYPE_CODES
from stepwell.checkpoint.format.values import decode, encode


class Box:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("background", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(new_run, dtype, background):
    first = new_run(dtype=dtype, background=background).save_at(20)
    first.checkpoints.wait()
    resumed = new_run(dtype=dtype, seed=1)
    assert resumed.checkpoints.resume() == 20
    resumed.save_at(40)
    unbroken = new_run(first.checkpoints.root / "other", dtype=dtype).save_at(40)
    assert_same_bits(resumed.state(), unbroken.state())


def test_no_checkpoint_gives_zero_and_makes_no_folder(new_run, tmp_path):
    assert new_run(tmp_path / "new").checkpoints.resume() == 0
    assert not (tmp_path / "new").exists()


LOOP = """
    import random, sys, numpy as np, torch, xxhash, stepwell
    from support import TinyModel, raw_bytes
    from torchdata.stateful_dataloader import StatefulDataLoader

    root, stop = sys.argv[1], int(sys.argv[2])
    random.seed(0), np.random.seed(0)
    model = TinyModel(torch.bfloat16, dropout=0.3)
    loader = StatefulDataLoader(range(64), batch_size=8, shuffle=True)
    stepper = stepwell.Stepper(model, {"schedule": {"name": "cosine", "total_steps": 24}})
    checkpoints = stepwell.Checkpoints(root, {"model": model, "stepper": stepper, "data": loader})
    checkpoints.resume()
    while stepper.step_count < stop:
        for ids in loader:
            stepper.backward(model(ids % 16) * (random.random() + np.random.rand()))
            stepper.step()
            weights = b"".join(raw_bytes(stepper.optimizer.master(p)) for p in model.parameters())
            print(ids.tolist(), xxhash.xxh3_64_hexdigest(weights))
            if stepper.step_count == stop:
                checkpoints.save(stop)
                break
"""


def test_new_processes_go_on_from_an_epochs_end_and_twice_within_one(tmp_path):
    """Each line is a batch's ids and a hash of the masters; all three generators matter to it."""
    unbroken = python(LOOP, tmp_path / "a", 24)
    assert "".join(python(LOOP, tmp_path / "b", stop) for stop in (8, 13, 15, 24)) == unbroken
    assert len(set(unbroken.splitlines())) == 24


def test_two_epochs_and_two_more_are_four_whole_epochs(tmp_path):
    seen = []
    for step in (1, 2):
        loader = StatefulDataLoader(range(100), batch_size=10)
        checkpoints = Checkpoints(tmp_path, {"data": loader})
        checkpoints.resume()
        seen += [sum(map(len, loader)) for _ in range(2)]
        checkpoints.save(step)
    assert seen == [100] * 4


def test_the_generators_are_always_restored(tmp_path):
    def draw():
        return random.gauss(), np.random.randn(), torch.randn(()).item()

    draw()  # leaves a cached second Gaussian in each
    Checkpoints(tmp_path, {}).save(0)
    expected = draw()
    Checkpoints(tmp_path, {}).resume()
    assert draw() == expected


@pytest.mark.parametrize("kind", [stepwell.AdamW, torch.optim.AdamW, torch.optim.Adafactor])
def test_a_bare_optimizer_and_scheduler_are_saved_by_name(tmp_path, kind):
    def build(seed, order):
        model, extra = TinyModel(seed=seed), nn.Linear(2, 2)
        optimizer = kind([*model.parameters(), *extra.parameters()][::order])
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
        return {"optimizer": optimizer, "model": model, "lr": scheduler, "extra": extra}

    first, second = build(0, 1), build(1, -1)
    run(first["optimizer"], range(2))
    first["lr"].step()
    folder = Checkpoints(tmp_path, first).save(2)
    keys = load_file(folder / "state/optimizer.safetensors").keys()
    assert {"state/block.0.bias/step", "state/extra:weight/step"} <= keys
    Checkpoints(tmp_path, second).resume()
    assert_same_bits(snapshot(second["optimizer"])[::-1], snapshot(first["optimizer"]))
    assert_same_bits(second["lr"].state_dict(), first["lr"].state_dict())


def wrapped(kind, model):
    if kind == "compiled":
        return torch.compile(model, backend="eager")
    if kind == "data parallel":
        return nn.DataParallel(torch.compile(model, backend="eager"))
    if kind == "inner":
        model.block = checkpoint_wrapper(torch.compile(model.block, backend="eager"))
    return model


@pytest.mark.parametrize("saver", ["plain", "compiled", "data parallel", "inner"])
@pytest.mark.parametrize("loader", ["plain", "compiled", "data parallel", "inner"])
def test_wrappers_do_not_change_names(tmp_path, saver, loader):
    steppers = [stepwell.Stepper(wrapped(k, TinyModel(seed=len(k))), {}) for k in (saver, loader)]
    run(steppers[0].optimizer, [0])
    first, second = (Checkpoints(tmp_path, {"model": s.model, "stepper": s}) for s in steppers)
    saved = load_file(first.save(1) / "model.safetensors")
    assert saved.keys() == dict(TinyModel().named_parameters()).keys()
    second.resume()
    assert_same_bits(*(snapshot(stepper.optimizer) for stepper in steppers))


def test_frozen_weights_buffers_layouts_and_extra_state_come_back(tmp_path):
    class Net(nn.Sequential):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    first, second = (
        Net(nn.Conv2d(3, 4, 2).requires_grad_(False), nn.BatchNorm2d(4)).to(
            memory_format=torch.channels_last
        )
        for _ in range(2)
    )
    first.note, second.note = {"calls": (1, torch.ones(2))}, None
    first(torch.randn(2, 3, 5, 5))
    Checkpoints(tmp_path, {"model": first}).save(1)
    address = second[0].weight.data_ptr()
    Checkpoints(tmp_path, {"model": second}).resume()
    assert_same_bits(second.state_dict(), first.state_dict())
    assert second[0].weight.data_ptr() == address


def test_a_users_values_keep_their_types(tmp_path):
    shared = torch.arange(12.0).view(3, 4)
    value = {
        "numbers": [1, 2**80, 0.1, -0.0, math.inf, -math.inf, math.nan, True, None],
        "keys": {1: "a", (2, 3): b"\x00\xff", "$tensor": "text", "é\udc80": {}},
        "containers": ((), {4}, frozenset({5}), collections.deque([1], 3), torch.Size([2])),
        "mappings": [collections.Counter("aab"), collections.OrderedDict(b=1, a=2)],
        "numpy": [
            np.float32(0.1),
            np.float64(2),
            np.eye(2, dtype=">i2").T,
            np.array(3),
            np.bool_(1),
        ],
        "views": [shared, shared.t(), shared[1], shared[:1, 2], shared[:0], shared[0, 0]],
        "dtypes": [(torch.ones(24, dtype=torch.uint8).view(dtype), dtype) for dtype in DTYPE_CODES],
        "a/b": torch.ones(1),
        "a": {"b": torch.zeros(1)},
    }
    Checkpoints(tmp_path, {"box": Box(value), "bare": Box(shared)}).save(1)
    state = {"box": Box(), "bare": Box()}
    Checkpoints(tmp_path, state).resume()
    assert_same_bits([box.value for box in state.values()], [value, shared])


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()


@given(
    st.recursive(
        ATOMS,
        lambda inner: (
            st.lists(inner)
            | st.tuples(inner, inner)
            | st.dictionaries(st.sampled_from(["a", "$float", "", 1, None]), inner)
        ),
        max_leaves=8,
    )
)
def test_any_plain_value_survives_strict_json(value):
    data, tensors = encode(value, "value")
    assert_same_bits(decode(json.loads(json.dumps(data, allow_nan=False)), tensors.get), value)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"a": [0, print]}, r"box\['a'\]\[1\]: it is a builtin_function"),
        (np.array([None]), "it is a ndarray"),
        ({"t": torch.ones(1, dtype=torch.complex128)}, "t of 'box': safetensors has no"),
        ({"t": torch.ones(1, device="meta")}, "meta device"),
    ],
)
def test_what_would_need_a_pickle_is_refused_by_name(tmp_path, on_disk, value, message):
    with pytest.raises(CheckpointError, match=message):
        Checkpoints(tmp_path, {"box": Box(value)}).save(1)
    assert on_disk() == []


def test_missing_state_raises_unless_only_weights_are_asked_for(new_run, tmp_path):
    model = TinyModel(seed=5)
    folder = Checkpoints(tmp_path / "a", {"model": model}).save(7)
    other = new_run(tmp_path / "b", dtype=torch.float32)
    with pytest.raises(
        CheckpointError, match=r"no state for 'stepper'.*restart=.*weights_only=True"
    ):
        other.checkpoints.resume(folder)
    assert_same_bits(other.model.state_dict(), TinyModel().state_dict())

    other, generator = new_run(tmp_path / "b"), torch.get_rng_state()
    assert other.checkpoints.resume(tmp_path / "a", weights_only=True) == 7
    assert torch.equal(torch.get_rng_state(), generator)
    assert_same_bits(other.model.state_dict(), model.bfloat16().state_dict())
    other.save_at(1)


def test_saved_state_that_is_left_out_is_warned_of(new_run, tmp_path):
    model = new_run().save_at(1).model
    with pytest.warns(StepwellWarning, match="also holds 'stepper'"):
        Checkpoints(tmp_path, {"model": model}).resume()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(2, 2), "it lacks weight, bias; it also has"),
        (lambda: TinyModel(torch.bfloat16, width=4), r"is \[8\], not \[4\]"),
        (lambda: TinyModel(), "saved as torch.bfloat16, and is now torch.float32"),
    ],
)
def test_a_mismatch_is_reported_before_anything_changes(new_run, tmp_path, build, message):
    new_run().save_at(1)
    torch.manual_seed(3)
    model = build()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    checkpoints = Checkpoints(tmp_path, {"model": model, "stepper": stepwell.Stepper(model, {})})
    with pytest.raises(CheckpointError, match=message):
        checkpoints.resume()
    assert_same_bits(model.state_dict(), before)


def test_weights_that_were_saved_as_empty_placeholders_are_listed(tmp_path):
    hollow = nn.Linear(3, 3)
    hollow.weight.data = torch.empty(0)
    Checkpoints(tmp_path, {"model": hollow}).save(1)
    with pytest.raises(CheckpointError, match=r"weight is \[0\], not \[3, 3\]"):
        Checkpoints(tmp_path, {"model": nn.Linear(3, 3)}).resume()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_saving_and_resuming_need_little_more_memory_than_a_fresh_run(tmp_path):
    code = """
        import sys, torch, stepwell
        from support import memory_bytes, reset_peak_memory
        model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000) for _ in range(20)))
        stepper = stepwell.Stepper(model, {})
        checkpoints = stepwell.Checkpoints(sys.argv[1], {"model": model, "stepper": stepper})
        checkpoints.resume()
        stepper.backward(model(torch.ones(1000)).sum())
        stepper.step()
        print(memory_bytes("VmHWM"))
        checkpoints.save(stepper.step_count)
        print(memory_bytes("VmHWM"))
    """
    fresh, *others = map(int, (python(code, tmp_path) + python(code, tmp_path)).split())
    assert max(others) - fresh < 0.1 * 20e6 * 12
