"""torch's ZeroRedundancyOptimizer, around stepwell's optimizers and around torch's own."""

import pytest
import torch
from matrix import small_weights
from ranks import scenario
from support import assert_same_bits, set_gradients
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close

import stepwell
from stepwell import StepwellWarning


@scenario("AdamW", "Prodigy")
def the_clip_the_skip_and_the_sums_are_those_of_the_whole_model(name):
    kind, options = vars(stepwell)[name], {"max_grad_norm": 0.5, "eps": 1.0, "backend": "reference"}
    ours, theirs = (small_weights(torch.float64, [(9, 7), (5,), (4, 3)]) for _ in range(2))
    wrapper = ZeroRedundancyOptimizer(ours[:1], kind, **options)  # which leaves a rank nothing
    alone = kind(theirs[:1], **options)
    for k in range(4):
        for optimizer, params in ((wrapper, ours), (alone, theirs)):
            if k == 1:
                optimizer.add_param_group({"params": params[1:]})
            set_gradients(k, params)
            optimizer.step()
        assert_close(wrapper.optim.last_step.grad_norm, alone.last_step.grad_norm)
    assert_close(ours, theirs, rtol=1e-12, atol=0)
    before = [param.detach().clone() for param in ours]
    ours[1].grad[0] = torch.inf
    with pytest.warns(StepwellWarning, match="skipped"):
        wrapper.step()
    assert_same_bits([param.detach() for param in ours], before)
