"""What low precision costs, and what it must not."""

from functools import partial

import pytest
import torch
from support import TinyModel, assert_same_bits, parameters, run, snapshot
from torch import nn

import stepwell


@pytest.mark.parametrize(("state_bits", "master_bits", "most"), [(8, 24, 3.13), (4, 16, 1.63)])
def test_bytes_of_state_for_a_large_bf16_matrix(state_bits, master_bits, most):
    (param,) = parameters(torch.bfloat16, [(512, 1408)])
    optimizer = run(stepwell.AdamW([param], state_bits=state_bits, master_bits=master_bits), [0])
    tensors = optimizer.state[param].values()
    assert sum(tensor.untyped_storage().nbytes() for tensor in tensors) / param.numel() <= most


def test_small_tensors_keep_fp32_state():
    params = parameters(shapes=[(4095,), (4096,)])
    optimizer = run(stepwell.AdamW(params, state_bits=4), [0])
    kinds = [[optimizer.state[p][name].dtype for name in ("exp_avg", "exp_avg_sq")] for p in params]
    assert kinds == [[torch.float32, torch.float32], [torch.uint8, torch.int8]]


@pytest.mark.parametrize("lr", [1e-4, 1e-6])
@pytest.mark.parametrize("master_bits", [24, 16])
def test_updates_far_below_the_last_bit_are_not_lost(master_bits, lr):
    param = nn.Parameter(torch.ones(50_000, dtype=torch.bfloat16))
    param.grad = torch.ones_like(param)
    optimizer = stepwell.AdamW([param], lr=lr, weight_decay=0, master_bits=master_bits)
    for _ in range(500):
        optimizer.step()
    assert (1 - optimizer.master(param)).mean().item() == pytest.approx(500 * lr, rel=0.04)


@pytest.mark.parametrize("state_bits", [16, 8, 4])
def test_a_slow_second_moment_rises_and_falls_as_in_fp32(state_bits):
    """With beta2 = 0.999 it moves by far less than a code a step."""
    (param,) = parameters(shapes=[(128, 64)])
    optimizers = [stepwell.AdamW([param], lr=0, state_bits=bits) for bits in (state_bits, 32)]
    for scale, steps in [(1.0, 300), (3.0, 500), (0.0, 1000)]:
        for _ in range(steps):
            param.grad = torch.randn_like(param) * scale
            for optimizer in optimizers:
                optimizer.step()
        widened = stepwell.AdamW([param])
        widened.load_state_dict(optimizers[0].state_dict())
        ours, exact = (each.state[param]["exp_avg_sq"] for each in (widened, optimizers[1]))
        assert (ours.mean() / exact.mean()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("state_bits", [8, 4])
def test_updates_stay_bounded_beside_gradients_a_million_times_larger(state_bits):
    param = nn.Parameter(torch.zeros(128, 64))
    optimizer = stepwell.AdamW([param], lr=1, weight_decay=0, state_bits=state_bits)
    sizes = 10 ** (-6 * torch.rand_like(param))
    for _ in range(300):
        param.grad = torch.randn_like(param) * sizes
        optimizer.step()
        assert param.abs().max() < 5
        param.data.zero_()


def neighbours_move(make, dtype, outlier):
    """The mean move of the weights that share each block with one of larger gradients."""
    optimizer, sizes = (
        make([weight := nn.Parameter(torch.zeros(128, 32, dtype=dtype))]),
        torch.ones(32),
    )
    sizes[0], generator = outlier, torch.Generator().manual_seed(0)
    for _ in range(1500):
        weight.grad = ((0.1 + torch.randn(128, 32, generator=generator)) * sizes).to(dtype)
        optimizer.step()
    return weight[:, 1:].mean().item()


@pytest.mark.parametrize(("beta2", "outlier"), [(0.95, 1), (0.999, 1), (0.999, 1000)])
def test_four_bit_adamw_moves_as_far_as_torchs_in_fp64(beta2, outlier):
    options = {"betas": (0.9, beta2), "weight_decay": 0}
    ours = neighbours_move(partial(stepwell.AdamW, state_bits=4, **options), torch.float32, outlier)
    exact = neighbours_move(partial(torch.optim.AdamW, **options), torch.float64, outlier)
    assert ours == pytest.approx(exact, rel=0.03)


def test_an_outlier_does_not_freeze_its_neighbours_under_lion():
    ours = neighbours_move(partial(stepwell.Lion, lr=1e-3, state_bits=4), torch.float32, 1000)
    assert ours / neighbours_move(partial(stepwell.Lion, lr=1e-3), torch.float64, 1000) > 0.75


@pytest.mark.parametrize("beta", [0.99, 0.999])
def test_a_slow_momentum_in_four_bits_does_not_run_away(beta):
    param = nn.Parameter(torch.zeros(128, 64))
    optimizer = stepwell.SGD([param], lr=1 - beta, momentum=beta, state_bits=4)
    for _ in range(3000):
        param.grad = torch.randn_like(param)
        param.data.zero_()
        optimizer.step()
    assert param.std() < 12 * ((1 - beta) / (1 + beta)) ** 0.5


@pytest.mark.parametrize("told", [False, True])
@pytest.mark.parametrize("state_bits", [8, 4])
def test_an_embedding_of_zipf_distributed_tokens_trains_as_in_fp32(state_bits, told):
    def train(recipe):
        torch.manual_seed(0)
        table, targets = nn.Embedding(2000, 32), torch.randn(2000, 32)
        stepper, largest = stepwell.Stepper(table, recipe), 0
        for _ in range(500):
            tokens = torch.multinomial(1 / torch.arange(1.0, 2001), 128, replacement=True)
            before = table.weight.detach().clone()
            stepper.backward((table(tokens) - targets[tokens]).square().mean())
            stepper.step()
            largest = max(largest, (table.weight - before).abs().max().item())
        loss = (table.weight - targets).square().mean().item()
        return loss, largest, stepper.optimizer.param_groups[0]["state_bits"]

    groups = [{"match": "*", "state_bits": state_bits}] if told else []
    loss, largest, bits = train(
        {"optimizer": {"lr": 0.02, "state_bits": state_bits}, "groups": groups}
    )
    exact_loss, exact_largest, _ = train({"optimizer": {"lr": 0.02}})
    assert bits == (state_bits if told else 32)
    assert loss <= exact_loss * (1.05 if told else 1)
    assert largest <= exact_largest * (3 if told else 1)


def test_noise_follows_the_seed_and_the_parameter_but_not_torchs_generator():
    def weights(seed, torch_seed):
        params = [nn.Parameter(torch.ones(5000, dtype=torch.bfloat16)) for _ in range(2)]
        for param in params:
            param.grad = torch.ones_like(param)
        torch.manual_seed(torch_seed)
        stepwell.AdamW(params, master_bits=16, seed=seed).step()
        return params

    assert_same_bits(weights(0, 1), weights(0, 2))
    assert not torch.equal(weights(0, 1)[0], weights(1, 1)[0])
    assert not torch.equal(*weights(0, 1))


@pytest.mark.parametrize("name", ["adamw", "sgd", "lion", "stableadamw", "came", "apollo", "muon"])
def test_a_recipes_optimizer_resumes_from_a_checkpoint_bit_for_bit(tmp_path, name):
    extra = {"sgd": {"momentum": 0.9}, "apollo": {"proj": "svd", "update_proj_gap": 4}}.get(
        name, {}
    )
    recipe = {"optimizer": {"name": name, "lr": 1e-3, "state_bits": 4, "master_bits": 24, **extra}}
    steppers = [
        stepwell.Stepper(TinyModel(torch.bfloat16, seed=s, width=70), recipe) for s in (0, 1)
    ]
    first, second = (
        stepwell.Checkpoints(tmp_path, {"model": s.model, "stepper": s}) for s in steppers
    )
    run(steppers[0].optimizer, range(3))
    first.save(3)
    second.resume()
    assert_same_bits(*(snapshot(run(stepper.optimizer, range(3, 6))) for stepper in steppers))
    assert (torch.int8 if name == "lion" else torch.uint8) in {
        t.dtype for state in snapshot(steppers[1].optimizer) for t in state.values()
    }
