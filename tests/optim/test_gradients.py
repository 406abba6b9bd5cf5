import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import DTYPES, assert_same_bits, parameters, set_gradients, wide_copies
from torch.testing import assert_close

import stepwell


@given(
    sizes=st.lists(st.integers(0, 700), min_size=1, max_size=4),
    dtype=st.sampled_from(DTYPES),
    scale=st.sampled_from([1e-30, 1e-6, 1.0, 1e3]),
)
def test_norm_and_maximum_are_those_of_exact_arithmetic(sizes, dtype, scale):
    params = parameters(dtype, [(size,) for size in sizes])
    set_gradients(0, params, scale=scale)
    values = [value for param in params for value in param.grad.tolist()]
    assert stepwell.gradient_norm(params).item() == pytest.approx(math.hypot(*values), 1e-7, 0)
    assert stepwell.max_gradient(params).item() == max(map(abs, values), default=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("index", [0, 77, 299_999])
def test_nan_is_never_hidden(dtype, index):
    params = parameters(dtype, [(5,), (300_000,), (5,)])
    set_gradients(0, params)
    params[0].grad[0] = params[1].grad[1] = math.inf
    params[1].grad[index] = math.nan
    assert stepwell.max_gradient(params).isnan()
    assert stepwell.gradient_norm(params).isnan()


@pytest.mark.parametrize("limit", [0.5, 1000.0, math.inf])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_clipping_agrees_with_torch(dtype, limit):
    params = parameters(dtype)
    copies = wide_copies(params)
    set_gradients(0, params, copies)
    norm = stepwell.clip_grad_norm_(iter(params), limit)
    assert_close(norm, torch.nn.utils.clip_grad_norm_(copies, limit))
    assert_close([p.grad for p in params], [copy.grad.to(dtype) for copy in copies])


def test_clipping_leaves_gradients_alone_if_off_or_not_finite():
    params = parameters()
    set_gradients(0, params)
    stepwell.clip_grad_norm_(params, 0)
    assert params[0].grad.norm() > 10
    params[1].grad[0] = math.nan
    before = [param.grad.clone() for param in params]
    assert stepwell.clip_grad_norm_(params, 1.0).isnan()
    assert_same_bits([param.grad for param in params], before)
    with pytest.raises(stepwell.TrainingError, match=r"shape \[5\]"):
        stepwell.clip_grad_norm_(params, 1.0, error_if_nonfinite=True)


def test_one_tensor_no_gradients_and_repeats():
    param = torch.nn.Parameter(torch.zeros(2))
    assert stepwell.gradient_norm([param]) == stepwell.max_gradient([]) == 0
    param.grad = torch.tensor([3.0, -4.0])
    assert stepwell.gradient_norm(param) == stepwell.gradient_norm([param, param]) == 5
    param.grad = param.grad.to_sparse()
    assert stepwell.gradient_norm(param) == 5
