"""Every rule at every precision, on the reference and Numba backends."""

import copy
import io
import itertools
import math

import pytest
import torch
from matrix import CASES, RULES, STATE_BITS, build, masters, small_weights
from support import assert_same_bits, parameters, run, set_gradients, snapshot
from torch import nn

import stepwell


@pytest.mark.parametrize(("rule", "dtype", "master_bits", "state_bits"), CASES, ids=str)
def test_backends_agree_skip_and_resume_bit_for_bit(rule, dtype, master_bits, state_bits):
    exact = build(rule, small_weights(dtype))
    start, goal = masters(exact), masters(run(exact, range(6)))
    ends = []
    for backend in ("numba", "reference"):
        extras = {"state_bits": state_bits, "master_bits": master_bits, "backend": backend}
        params, file = small_weights(dtype), io.BytesIO()
        first = run(build(rule, params, **extras), range(3))  # between Apollo's projections
        torch.save([params, first.state_dict()], file)

        params[2].grad[5, 5] = math.nan
        with pytest.warns(stepwell.StepwellWarning):
            first.step()
        file.seek(0)
        weights, state_dict = torch.load(file, weights_only=True)
        second = build(rule, weights, **extras)
        second.load_state_dict(state_dict)
        assert_same_bits(snapshot(second), snapshot(first))
        generator = torch.get_rng_state()
        assert_same_bits(snapshot(run(second, range(3, 6))), snapshot(run(first, range(3, 6))))
        assert torch.equal(torch.get_rng_state(), generator)
        ends.append(masters(first))

    # A last-place difference now and then tips a rounding, so a few elements may differ by more.
    distance = (goal - start).norm()
    assert (ends[0] - ends[1]).norm() < (
        2e-5 if state_bits == master_bits == 32 else 5e-3
    ) * distance
    allowed = {32: 1e-5, 16: 0.03, 8: 0.08, 4: 0.3}[state_bits] + {32: 0, 24: 0.02, 16: 0.05}[
        master_bits
    ]
    assert (ends[0] - goal).norm() < allowed * distance


@pytest.mark.parametrize("rule", RULES)
def test_layout_and_size_do_not_change_the_result(backend, rule, monkeypatch):
    """Tensors larger than a chunk or a tile, walked directly and through copies."""
    # An iteration in bf16 would magnify last-place differences, on processors that run one.
    monkeypatch.setattr("stepwell.optim.muon.has_fast_bf16", lambda device: False)
    shapes = [(300, 1001), (40, 50, 3, 3), *([(2, 270_003)] if rule != "Apollo" else [])]
    ends = []
    for layout in (torch.clone, lambda t: t.mT.contiguous().mT):
        params = [nn.Parameter(layout(p.detach())) for p in small_weights(torch.bfloat16, shapes)]
        optimizer = build(rule, params, state_bits=4, master_bits=24, backend=backend)
        ends.append(masters(run(optimizer, range(2))))
    other = "numba" if backend == "reference" else "reference"
    optimizer = build(
        rule, small_weights(torch.bfloat16, shapes), state_bits=4, master_bits=24, backend=other
    )
    start = masters(optimizer)
    for end in (ends[1], masters(run(optimizer, range(2)))):
        assert (end - ends[0]).norm() < 5e-3 * (ends[0] - start).norm()


@pytest.mark.parametrize("rule", ["AdamW", "SGD", "Lion", "StableAdamW"])
def test_the_thread_count_changes_no_bit(backend, rule):
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        params = small_weights(torch.bfloat16, [(500, 701)])
        optimizer = build(rule, params, state_bits=4, master_bits=24, backend=backend)
        results.append(snapshot(run(optimizer, range(2))))
    assert_same_bits(*results)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("state_bits", [32, 4])
def test_zero_gradients_and_dead_rows_stay_finite(backend, rule, state_bits):
    params = small_weights(torch.float32)
    optimizer = build(rule, params, state_bits=state_bits, backend=backend)
    for step in range(4):
        set_gradients(step, params, scale=float(step % 2))
        params[0].grad[3] = params[0].grad[:, 5] = 0
        optimizer.step()
    assert masters(optimizer).abs().max() < 2


@pytest.mark.parametrize(("saved", "loaded"), list(itertools.permutations(STATE_BITS, 2)))
@pytest.mark.parametrize("rule", ["AdamW", "Apollo"])
def test_state_saved_at_one_precision_loads_into_another(rule, saved, loaded):
    master_bits = {32: 32, 16: 32, 8: 24, 4: 16}
    params = small_weights(torch.bfloat16)
    first = run(build(rule, params, state_bits=saved, master_bits=master_bits[saved]), range(10))
    extras = {"state_bits": loaded, "master_bits": master_bits[loaded]}
    second = build(rule, copy.deepcopy(params), **extras)
    second.load_state_dict(first.state_dict())

    def kinds(optimizer):
        return [{k: (t.dtype, t.shape) for k, t in state.items()} for state in snapshot(optimizer)]

    assert kinds(second) == kinds(run(build(rule, small_weights(torch.bfloat16), **extras), [0]))
    start = masters(first)
    assert (
        (masters(second) - start).abs() <= start.abs() * 2.0 ** (9 - extras["master_bits"])
    ).all()
    goal, end = (masters(run(each, range(10, 13))) for each in (first, second))
    assert (end - goal).norm() < (0.4 if 4 in (saved, loaded) else 0.1) * (goal - start).norm()


def test_precision_is_per_group_and_may_change_during_a_run():
    first, second = params = parameters(shapes=[(64, 64)] * 2)
    optimizer = run(
        stepwell.AdamW([{"params": [first], "state_bits": 8}, {"params": [second]}]), [0]
    )
    assert [optimizer.state[p]["exp_avg"].dtype for p in params] == [torch.int8, torch.float32]
    optimizer.param_groups[0]["state_bits"] = 32
    run(optimizer, [1])
    exact = run(stepwell.AdamW(parameters(shapes=[(64, 64)] * 2)), range(2))
    assert set(optimizer.state[first]) == {"step", "exp_avg", "exp_avg_sq"}
    torch.testing.assert_close(
        snapshot(optimizer)[0]["exp_avg"], snapshot(exact)[0]["exp_avg"], atol=0.02, rtol=0
    )


@pytest.mark.parametrize(
    ("saved", "loaded"), list(itertools.permutations(["AdamW", "SGD", "Lion", "CAME", "Apollo"], 2))
)
def test_another_rules_state_is_refused(saved, loaded):
    state_dict = run(build(saved, parameters(shapes=[(9, 8)])), [0]).state_dict()
    with pytest.raises(stepwell.OptimizerError):
        build(loaded, parameters(shapes=[(9, 8)])).load_state_dict(state_dict)
