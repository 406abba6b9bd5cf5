"""Properties of the low-bit formats."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_bits
from torch import nn

import stepwell
from stepwell.kernels.store import Moment, Store
from stepwell.precision.fields import to_blocks
from stepwell.precision.masters import SplitMaster
from stepwell.precision.rounding import Dither, step_keys

FIRST, SECOND = Moment("m"), Moment("v", signed=False)
SLOW = Moment("m", slow=True)
LOW_BITS = [16, 8, 4]
SHAPES = st.sampled_from([(1,), (31,), (33,), (97,), (3, 1), (2, 32), (3, 65), (2, 3, 7)])
SEEDS = st.integers(0, 1000)


def normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def round_trip(moment, bits, value):
    store = Store((replace(moment, bits=bits),), torch.float32)
    stored = store.pack({moment.name: value})
    assert {k: (t.dtype, t.shape) for k, t in stored.items()} == {
        name: (field.dtype, field.shape(value.shape)) for name, field in store.fields.items()
    }
    return store.unpack(stored, value.shape)[moment.name]


def block_peaks(value):
    """For each element, the largest magnitude of the 32 in its row that it is stored with."""
    rows = value.reshape(len(value) if value.dim() > 1 else 1, -1).abs()
    peaks = [part.amax(1, keepdim=True).expand_as(part) for part in rows.split(32, dim=1)]
    return torch.cat(peaks, dim=1).view(value.shape)


def dither(step, count):
    key = step_keys(*torch.tensor([12345, 0, step], dtype=torch.int32))
    return Dither(key, to_blocks(torch.arange(count, dtype=torch.int32)))


@given(
    shape=SHAPES, seed=SEEDS, exponent=st.integers(-90, 110), moment=st.sampled_from([FIRST, SLOW])
)
@pytest.mark.parametrize("bits", LOW_BITS)
def test_a_first_moment_is_within_half_a_code_at_any_scale(bits, shape, seed, exponent, moment):
    value = normal(shape, seed) * 2.0**exponent
    peak = block_peaks(value) * (2 if moment.slow else 1.01)
    bound = {16: value.abs() / 256, 8: (value.abs() + peak / 247) / 32, 4: peak / 14}[bits]
    assert ((round_trip(moment, bits, value) - value).abs() <= bound * 1.001).all()


@given(shape=SHAPES, seed=SEEDS, exponent=st.integers(-60, 60), spread=st.floats(0, 12))
def test_a_second_moment_is_close_or_else_raised_and_never_zero(shape, seed, exponent, spread):
    bits, error, octaves = 8, 1 / 16, 31
    value = 2.0 ** (normal(shape, seed) * spread + exponent)
    ratio, floor = round_trip(SECOND, bits, value) / value, block_peaks(value) / 2.0**octaves
    assert (ratio >= 1 - error * 1.001).all()
    assert (ratio[value >= floor] <= 1 + error * 1.001).all()
    assert ((ratio * value)[value < floor] <= 2 * floor[value < floor]).all()


@given(shape=SHAPES, size=st.sampled_from([0.0, 1e-45, 1e-39, 1e-35, 3.3e38]), seed=SEEDS)
@pytest.mark.parametrize("bits", LOW_BITS)
def test_zeros_denormals_and_the_largest_floats_stay_finite_and_in_place(bits, shape, size, seed):
    value = normal(shape, seed).sign() * size
    for moment, each in [(FIRST, value), (SLOW, value), (SECOND, value.abs())]:
        result = round_trip(moment, bits, each)
        assert (result.abs().double() <= 2 * size + 1e-33 * bool(size)).all()
        assert (result.sign() * each.sign() >= 0).all()


@pytest.mark.parametrize("bits", LOW_BITS)
def test_rounding_is_unbiased(bits):
    first, second = normal((1, 32), 0), normal((1, 32), 1).exp()
    store = Store((Moment("m", bits, divided_by="v"), replace(SECOND, bits=bits)), torch.float32)
    count = 20_000
    stored = store.store(
        {"m": first.repeat(count, 1), "v": second.repeat(count, 1)}, dither(1, 32 * count)
    )
    for name, value in (("m", first), ("v", second)):
        draws = store.load(name, stored).double()
        assert ((draws.mean(0) - value).abs() <= 5 * draws.std(0) / count**0.5 + 1e-5).all()


@pytest.mark.parametrize("bits", [24, 16])
def test_masters_are_rounded_to_a_neighbour_without_bias(bits):
    value, count = normal((1, 32), 0), 20_000
    draws = SplitMaster(bits).load(
        SplitMaster(bits).store(value.repeat(count, 1), dither(1, 32 * count))
    )
    step = 2.0 ** (value.abs().log2().floor() + 9 - bits)
    assert ((draws - value).abs() < step).all()
    assert ((draws.double().mean(0) - value).abs() < 0.02 * step).all()


@given(bits=st.sampled_from([24, 16]), step=st.integers(0, 10**7))
def test_a_master_that_did_not_move_keeps_every_bit(bits, step):
    special = torch.tensor([0.0, -0.0, 1e-40, math.inf, -math.inf, 3.3e38, -1.0, 1.0])
    master = SplitMaster(bits)
    stored = master.store(torch.cat([special, normal((24,), step)])[None], dither(0, 32))
    assert_same_bits(master.store(master.load(stored), dither(step, 32)), stored)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("moment", [SECOND, SLOW], ids=["second", "slow first"])
def test_storing_again_and_again_adds_no_error(bits, moment):
    store = Store((replace(moment, bits=bits),), torch.float32)
    value = round_trip(moment, bits, normal((50, 32), 0).abs())
    stored = store.store({moment.name: value}, dither(0, 1600))
    for step in range(1, 20):
        stored = store.store({moment.name: store.load(moment.name, stored)}, dither(step, 1600))
    assert (store.load(moment.name, stored) != value).float().mean() < 0.05


def test_noise_is_uniform_and_unrelated_across_steps_streams_and_neighbours():
    count = 2**17
    draws = [dither(step, count)(stream, 16).flatten() for step in (1, 2) for stream in (0, 1, 2)]
    draws += [draws[0].roll(1), draws[0].roll(512)]
    for draw in draws:
        counts = torch.bincount(draw >> 8, minlength=256).double()
        assert ((counts - count / 256) ** 2 / (count / 256)).sum() < 350  # chi-squared, 255 degrees
    for pair in itertools.combinations(draws, 2):
        assert torch.corrcoef(torch.stack(pair).double())[0, 1].abs() < 0.012


@pytest.mark.parametrize("stream", [0, 1, 2])
def test_an_elements_noise_is_unrelated_to_its_past_and_to_elements_at_any_distance(stream):
    # Strides of matrices, and Fibonacci numbers, at which multiples of the golden ratio recur.
    distances = [*range(1, 33), *(2**k for k in range(6, 27)), 89, 987, 10946, 121393, 1346269]
    steps = torch.arange(2**16, dtype=torch.int32)
    keys = step_keys(*torch.tensor([12345, 0], dtype=torch.int32), steps)
    draws = Dither(keys, torch.tensor([0, *distances], dtype=torch.int32)[:, None])(stream, 16)
    assert torch.corrcoef(draws.double())[0, 1:].abs().max() < 0.02
    over_time = torch.fft.irfft(torch.fft.rfft(draws[0].double() - 2**15).abs().square())
    assert (over_time[1:] / over_time[0]).abs().max() < 0.02


@given(seed=SEEDS, width=st.integers(1, 100), exponent=st.integers(-140, 60))
@pytest.mark.parametrize("bits", LOW_BITS)
def test_compiled_codecs_store_the_same_bits(bits, seed, width, exponent):
    states = []
    for backend in ("numba", "reference"):
        param = nn.Parameter(torch.zeros(4096 // width + 1, width))
        optimizer = stepwell.AdamW([param], state_bits=bits, backend=backend)
        for step in range(2):
            param.grad = normal(param.shape, seed + step).relu() ** 5 * (-2.0) ** (
                exponent - 10 - step
            )
            optimizer.step()
        states.append(optimizer.state[param])
    assert_same_bits(*states)
