"""A background save copies our optimizers' state while training goes on, and is never a mix."""

import copy
import threading

import pytest
import torch
from support import TinyModel, assert_same_bits, python

import stepwell
from stepwell import CheckpointError, Checkpoints
from stepwell.checkpoint import background


@pytest.fixture
def copying(monkeypatch):
    """The thread's copy begins only once this event is set."""
    event, real = threading.Event(), background.Copy.finish
    monkeypatch.setattr(background.Copy, "finish", lambda *given: (event.wait(30), real(*given))[1])
    yield event
    event.set()


def step(state):
    state["model"](torch.arange(10)).backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def trained(kind=stepwell.AdamW, steps=2, **options):
    model = TinyModel(torch.bfloat16)
    state = {"model": model, "optimizer": kind(model.parameters(), lr=1e-2, **options)}
    for _ in range(steps):
        step(state)
    return state


def values(state):
    return copy.deepcopy([state["model"].state_dict(), state["optimizer"].state_dict()["state"]])


def zero_by_hand(state):
    for each in state["optimizer"].state.values():
        each["exp_avg"].zero_()


@pytest.mark.parametrize(
    ("options", "write"),
    [
        ({}, step),
        ({"state_bits": 4}, step),
        ({"gradient_release": True}, step),
        ({"kind": stepwell.ScheduleFreeAdamW}, lambda state: state["optimizer"].eval()),
        ({}, zero_by_hand),
        ({}, lambda state: state["optimizer"].state_dict()["state"][0]["exp_avg"].zero_()),
    ],
)
def test_whatever_writes_the_state_waits_for_the_copy(tmp_path, copying, options, write):
    expected = values(state := trained(**options))
    with Checkpoints(tmp_path, state, background=True) as checkpoints:
        checkpoints.save(2)
        assert not copying.is_set()
        threading.Timer(0.05, copying.set).start()
        write(state)
        assert copying.is_set()
    Checkpoints(tmp_path, resumed := trained(steps=0, **options)).resume()
    assert_same_bits(values(resumed), expected)


def test_a_forward_and_a_backward_pass_do_not_wait(tmp_path, copying):
    stepper = stepwell.Stepper(model := TinyModel(torch.bfloat16), {})
    with Checkpoints(tmp_path, {"model": model, "stepper": stepper}, background=True) as saves:
        for number in range(2):
            for batch in stepper.accumulate([torch.arange(10)]):
                stepper.backward(model(batch))
            if number:
                assert stepper.optimizer._lent is not None
                copying.set()
            saves.save(stepper.step().step)


@pytest.mark.parametrize("options", [{"kind": torch.optim.AdamW}, {"capturable": True}])
def test_state_that_others_may_write_is_copied_at_once(tmp_path, copying, options):
    expected = values(state := trained(**options))
    moment = next(iter(state["optimizer"].state.values()))["exp_avg"]
    with Checkpoints(tmp_path, state, background=True) as checkpoints:
        checkpoints.save(2)
        moment.zero_()
        copying.set()
    Checkpoints(tmp_path, resumed := trained(steps=0, **options)).resume()
    assert_same_bits(values(resumed), expected)


def test_a_write_through_an_earlier_reference_fails_the_save(tmp_path, copying, on_disk):
    moment = next(iter((state := trained())["optimizer"].state.values()))["exp_avg"]
    checkpoints = Checkpoints(tmp_path, state, background=True)
    checkpoints.save(2)
    moment.zero_()
    copying.set()
    with pytest.raises(CheckpointError, match="changed while a background save was copying"):
        checkpoints.close()
    assert on_disk() == []


def test_a_resume_into_another_precision_streams(tmp_path):
    printed = python(
        """
        import sys, torch, stepwell
        from support import memory_bytes, reset_peak_memory
        def start(bits):
            model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(64)))
            optimizer = stepwell.AdamW(model.parameters(), state_bits=bits, backend="reference")
            return {"model": model, "optimizer": optimizer}
        state = start(32)
        state["model"](torch.ones(512)).sum().backward()
        state["optimizer"].step()
        stepwell.Checkpoints(sys.argv[1], state).save(1)
        checkpoints = stepwell.Checkpoints(sys.argv[1], fresh := start(8))
        reset_peak_memory()
        before = memory_bytes("VmRSS")
        checkpoints.resume()
        print((memory_bytes("VmHWM") - before) / (64 * 512 * 512))
        converted = start(8)["optimizer"]
        converted.load_state_dict(state["optimizer"].state_dict())
        pairs = zip(converted.state.values(), fresh["optimizer"].state.values(), strict=True)
        assert all(a[key].equal(b[key]) for a, b in pairs for key in a)
        """,
        tmp_path,
        env={"MALLOC_MMAP_THRESHOLD_": "65536"},
    )
    assert float(printed) < 4  # bytes a parameter: the new state has 2, and the saved one 8
