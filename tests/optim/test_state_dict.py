import copy
import io
import math
import pickle

import pytest
import torch
from support import DTYPES, TinyModel, assert_same_bits, parameters, run, snapshot, wide_copies
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.testing import assert_close

import stepwell


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_round_trip_keeps_every_dtype_and_bit(backend, dtype):
    params = parameters(dtype)
    first = stepwell.AdamW(params, lr=1e-5, amsgrad=True, max_grad_norm=1.0, backend=backend)
    run(first, range(20))
    second = stepwell.AdamW(through_a_file(params), max_grad_norm=1.0, backend=backend)
    second.load_state_dict(through_a_file(first.state_dict()))
    assert_same_bits(second.state_dict(), first.state_dict())
    assert_same_bits(snapshot(run(second, range(20, 40))), snapshot(run(first, range(20, 40))))


def test_a_bf16_parameter_has_ten_bytes_of_state():
    (param,) = parameters(torch.bfloat16, [(100, 100)])
    state = run(stepwell.AdamW([param]), [0]).state[param]
    assert sum(tensor.nbytes for tensor in state.values()) == 10 * param.numel() + 4  # the count


def test_loading_copies_unless_asked_to_assign():
    first = run(stepwell.AdamW(parameters()), [0])
    before = snapshot(first)
    second = stepwell.AdamW(parameters())
    second.load_state_dict(first.state_dict())
    run(second, [1])
    assert_same_bits(snapshot(first), before)
    second.load_state_dict(first.state_dict(), assign=True)
    assert second.state_dict()["state"][0]["exp_avg"] is first.state_dict()["state"][0]["exp_avg"]


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"amsgrad": True}], ids=str)
def test_a_run_switches_from_torch_and_back(backend, options):
    params = parameters()
    start = run(torch.optim.AdamW(params, lr=0.01, **options), range(10))
    middle = stepwell.AdamW(params, backend=backend)
    middle.load_state_dict(through_a_file(start.state_dict()))
    run(middle, range(10, 20))
    end = torch.optim.AdamW(params)
    end.load_state_dict(through_a_file(middle.state_dict()))
    run(end, range(20, 30))
    unbroken = run(torch.optim.AdamW(parameters(), lr=0.01, **options), range(30))
    assert_close(snapshot(end), snapshot(unbroken), rtol=1e-5, atol=1e-6)


def test_torchs_bf16_moments_are_widened_and_our_settings_stay():
    params = parameters(torch.bfloat16)
    theirs = run(torch.optim.AdamW(params), range(5))
    ours = stepwell.AdamW(params, max_grad_norm=2.0, backend="reference")
    ours.load_state_dict(theirs.state_dict())
    assert_same_bits(ours.state[params[0]]["exp_avg"], theirs.state[params[0]]["exp_avg"].float())
    assert_same_bits(ours.master(params[0]), params[0].float())
    assert ours.param_groups[0]["max_grad_norm"] == 2.0

    other = stepwell.AdamW(wide_copies(params), max_grad_norm=2.0, backend="numba")
    other.load_state_dict(ours.state_dict())
    assert other.param_groups[0]["backend"] == "numba"
    assert "remainder" not in snapshot(other)[0]


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (lambda: torch.optim.SGD(parameters(), momentum=0.9), "another kind of optimizer"),
        (lambda: torch.optim.AdamW(parameters()[::-1]), "another model"),
        (lambda: torch.optim.AdamW(parameters()[:2]), r"sizes \[2\].*\[5\]"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(saved, message):
    optimizer = run(stepwell.AdamW(parameters(), lr=0.5), [0])
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(stepwell.OptimizerError, match=message):
        optimizer.load_state_dict(run(saved(), [0]).state_dict())
    assert_same_bits(optimizer.state_dict(), before)


def test_load_hooks_see_the_real_state():
    params, seen = parameters(torch.bfloat16), []
    optimizer = run(stepwell.AdamW(params), [0])
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [5, 5]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_copies_go_on_alike_and_keep_the_count_of_skips(clone):
    params = parameters(torch.bfloat16)
    optimizer = run(stepwell.AdamW(params, max_grad_norm=1.0), range(2))
    params[0].grad.fill_(math.inf)
    with pytest.warns(stepwell.StepwellWarning):
        optimizer.step()
    twin, loaded = clone(optimizer), stepwell.AdamW(parameters(torch.bfloat16), max_grad_norm=1.0)
    loaded.load_state_dict(optimizer.state_dict())
    assert twin.skipped_steps == loaded.skipped_steps == 1
    assert_same_bits(snapshot(run(twin, [2])), snapshot(run(optimizer, [2])))


@pytest.mark.parametrize("flatten", [False, True])
def test_torchs_distributed_state_dict_helpers(flatten):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model = TinyModel(torch.bfloat16)
    first = run(stepwell.AdamW(model.parameters(), lr=0.1), range(3))
    twin = copy.deepcopy(model)
    twin.zero_grad()
    second = stepwell.AdamW(twin.parameters())
    saved = get_optimizer_state_dict(model, first, options=options)
    set_optimizer_state_dict(twin, second, saved, options=options)
    assert_same_bits(snapshot(run(second, [3])), snapshot(run(first, [3])))
