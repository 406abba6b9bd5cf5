"""With default settings the update is the one that the user meant, or the run is refused."""

import copy
import json

import bitsandbytes
import pytest
import torch
import transformers
from safetensors.torch import load_file
from support import assert_same_bits
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import stepwell
from stepwell import Checkpoints, RecipeError, Stepper, TrainingError

SGD = {"optimizer": {"name": "sgd", "lr": 0.1}}
TRAINER = {"model_name_or_path": "m", "learning_rate": 1e-4, "max_steps": 10}


def update(stepper, seed=0, factor=1.0):
    rows = torch.randn(8, 4, generator=torch.Generator().manual_seed(seed)) * factor
    dtype = next(stepper.model.parameters()).dtype
    stepper.backward(stepper.model(rows.to(dtype)).square().mean())
    return stepper.step()


@pytest.mark.parametrize("kind", [stepwell.AdamW, torch.optim.AdamW, stepwell.Muon])
@pytest.mark.parametrize(
    ("recipe", "rate"),
    [
        ({"clip": {"norm": 1.0}}, 1e-5),
        ({"schedule": {"warmup_steps": 4}}, 2.5e-6),
        ({"model_name_or_path": "m", "max_grad_norm": 1.0, "lr_scheduler_type": "constant"}, 1e-5),
        ({"optimizer": {"lr": 1e-3}}, 1e-3),
    ],
    ids=str,
)
def test_a_recipe_sets_the_rate_of_ones_own_optimizer_only_if_it_names_one(kind, recipe, rate):
    edited = stepwell.load_recipe(
        stepwell.load_recipe(recipe), overrides=["skip.max_consecutive=3"]
    )
    for source in (recipe, edited):
        model = nn.Linear(4, 4)
        groups = [{"params": [model.weight]}, {"params": [model.bias]}]
        stepper = Stepper(model, source, optimizer=kind(groups, lr=1e-5))
        update(stepper)
        assert stepper.optimizer.param_groups[0]["lr"] == pytest.approx(rate)


def test_a_second_stepper_and_a_scheduler_find_the_rate_that_the_optimizer_was_built_with():
    model, schedule = nn.Linear(4, 4), {"name": "linear", "total_steps": 2, "min_lr": 1e-6}
    optimizer = stepwell.AdamW(model.parameters(), lr=1e-5)
    for _ in range(2):
        stepper = Stepper(model, {"schedule": schedule}, optimizer=optimizer)
        assert [update(stepper).lr for _ in range(3)] == pytest.approx([1e-5, 5.5e-6, 1e-6])
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    scheduler = stepwell.Scheduler(optimizer, {"schedule": schedule})
    optimizer.step()
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([5.5e-6])


def test_ones_own_groups_keep_their_rates_and_decays_under_a_schedule():
    model = nn.Linear(4, 4)
    groups = [{"params": [model.weight], "lr": 0.2}, {"params": [model.bias], "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.3)
    schedule = {"total_steps": 4, "weight_decay_shape": "linear", "final_weight_decay": 0.7}
    update(Stepper(model, {"schedule": schedule}, optimizer=optimizer))
    found = [group[key] for group in optimizer.param_groups for key in ("lr", "weight_decay")]
    assert found == pytest.approx([0.2, 0.4, 0.01, 0])


@pytest.mark.parametrize("written", [{"weight_decay": 0.3}, {"ema_decay": 0.9}], ids=str)
def test_a_written_option_that_ones_own_optimizer_lacks_is_refused(written):
    model = nn.Linear(4, 4)
    with pytest.raises(TrainingError, match=f"optimizer.{min(written)}=.*one place"):
        Stepper(model, {"optimizer": written}, optimizer=torch.optim.AdamW(model.parameters()))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (TRAINER | {"deepspeed": "nowhere.json"}, "nowhere.json was not found"),
        (TRAINER | {"vit_learning_rate": 1e-6}, "vit_learning_rate"),
        (TRAINER | {"embedding_weight_decay": 0.5}, "embedding_weight_decay"),
        ({"optim": {"lr": 1e-3, "clip_grad": 1, "vision_lr": 1e-5}}, "vision_lr"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_config_that_a_run_would_not_follow_can_be_planned_but_not_run(config, cause):
    model, recipe = nn.Linear(4, 4), stepwell.load_recipe(config)
    assert cause in " ".join(recipe.notes)
    assert stepwell.plan_run(model, recipe).groups
    for start in (Stepper, stepwell.build_optimizer):
        for source in (config, stepwell.load_recipe(recipe, total_steps=5)):
            with pytest.raises(RecipeError, match=f"cannot train.*{cause}"):
                start(model, source)


@pytest.mark.parametrize(
    "pack", [lambda x: x, lambda x: (x, x[:, 0]), lambda x: {"x": x}, lambda x: ["text"] * len(x)]
)
def test_micro_batches_count_by_their_rows(pack):
    model, rows = nn.Linear(4, 4), torch.randn(32, 4) * torch.arange(32)[:, None]
    parts, joined = rows.split([1, 31]), copy.deepcopy(model)
    stepper = Stepper(model, SGD)
    for _, part in zip(stepper.accumulate(map(pack, parts)), parts, strict=True):
        stepper.backward(model(part).square().mean())
    joined(rows).square().mean().backward()
    assert_close(model.weight.grad, joined.weight.grad)


@pytest.mark.parametrize("kind", ["CausalLM", "TokenClassification", "SequenceClassification"])
def test_micro_batches_count_by_their_target_tokens(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, pad_token_id=0)
    model = getattr(transformers, f"LlamaFor{kind}")(config).eval()
    joined, ids = copy.deepcopy(model), torch.randint(2, 11, (4, 9))
    labels = ids.clone() if kind == "CausalLM" else ids % 2
    labels[0, 2:] = labels[1, :4] = labels[3, 5:] = -100
    labels = labels[:, 0] if kind == "SequenceClassification" else labels
    window = [{"input_ids": ids[rows], "labels": labels[rows]} for rows in ([0], [1, 2, 3])]
    stepper = Stepper(model, SGD)
    for batch in stepper.accumulate(window):
        stepper.backward(model(**batch).loss)
    (loss := joined(input_ids=ids, labels=labels).loss).backward()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in joined.parameters()])
    assert stepper.step().loss == pytest.approx(loss.item())


def under_autocast(stepper, dtype=torch.float16):
    with torch.autocast("cpu", dtype):
        loss = stepper.model(torch.ones(2, 4)).float().square().mean() * 1e-8
    stepper.backward(loss)
    return stepper.step()


def test_fp16_autocast_turns_loss_scaling_on_and_a_resume_keeps_the_scale():
    model, recipe = nn.Linear(4, 4), {"loss_scale": {"growth_interval": 1}}
    (plain := copy.deepcopy(model))(torch.ones(2, 4)).square().mean().mul(1e-8).backward()
    report = under_autocast(stepper := Stepper(model, recipe))
    assert report.grad_norm == pytest.approx(
        float(stepwell.gradient_norm(plain.parameters())), rel=0.01
    )
    (resumed := Stepper(model, recipe)).load_state_dict(stepper.state_dict())
    (again := Stepper(model, recipe)).load_state_dict(resumed.state_dict())
    assert (report.loss_scale, under_autocast(again).loss_scale) == (2**16, 2**17)
    assert under_autocast(Stepper(model, recipe), torch.bfloat16).loss_scale == 1
    assert under_autocast(Stepper(model, {"loss_scale": {"enabled": False}})).grad_norm == 0


@pytest.mark.parametrize("way", ["compiled", "reentrant", "checkpointed"])
def test_fp16_is_found_inside_a_compiled_or_checkpointed_region(way):
    stepper = Stepper(model := nn.Linear(4, 4), {})
    region, rows = (lambda rows: model(rows).float()), torch.ones(2, 4, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        if way == "compiled":
            outputs = torch.compile(region, backend="aot_eager")(rows)
        else:
            outputs = checkpoint(region, rows, use_reentrant=way == "reentrant")
    stepper.backward(outputs.mean())
    assert stepper.step().loss_scale == 2**16


def test_fp32_state_that_is_nested_in_lists_is_not_cast_at_a_resume():
    def run(cut):
        torch.manual_seed(0)
        model, recipe = (
            nn.Linear(4, 4).bfloat16(),
            {"optimizer": {"name": "pytorch_optimizer.SOAP"}},
        )
        stepper = Stepper(model, recipe)
        for seed in range(4):
            if seed == cut:
                state, stepper = stepper.state_dict(), Stepper(model, recipe)
                stepper.load_state_dict(state)
            update(stepper, seed)
        return stepper.optimizer.state[model.weight]

    assert_same_bits(run(2), run(None))


@pytest.mark.parametrize("way", ["recipe", "own", "built"])
@pytest.mark.parametrize("kind", [torch.optim.RMSprop, torch.optim.Adagrad, torch.optim.NAdam])
def test_another_librarys_optimizer_moves_bf16_weights_as_it_does_fp32_ones(way, kind):
    model = nn.Linear(4, 4, bias=False).bfloat16()
    wide = copy.deepcopy(model).float()
    recipe = {"optimizer": {"name": f"torch.optim.{kind.__name__}", "lr": 1e-5}}
    if way == "built":
        ours = stepwell.build_optimizer(model, recipe)
    else:
        own = kind(model.parameters(), lr=1e-5) if way == "own" else None
        ours = Stepper(model, {} if own else recipe, optimizer=own)
    theirs = kind(wide.parameters(), lr=1e-5)
    for _ in range(100):
        model.weight.grad, wide.weight.grad = torch.ones(4, 4).bfloat16(), torch.ones(4, 4)
        ours.step()
        theirs.step()
    assert torch.equal(model.weight, wide.weight.bfloat16())


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_are_measured_clipped_and_applied(name):
    table, kind = nn.Embedding(10, 4, sparse=True), vars(torch.optim)[name]
    twin = copy.deepcopy(table)
    stepper = Stepper(table, {"clip": {"norm": 1.0}}, optimizer=kind(table.parameters(), lr=0.1))
    for rows in stepper.accumulate([torch.tensor([1, 2, 2]), torch.tensor([2])]):
        stepper.backward(table(rows).square().mean() * 9)
    (twin(torch.tensor([1, 2, 2, 2])).square().mean() * 9).backward()
    norm = twin.weight.grad.to_dense().norm()
    twin.weight.grad = twin.weight.grad.coalesce() / norm
    kind(twin.parameters(), lr=0.1).step()
    assert stepper.step().grad_norm == pytest.approx(norm.item())
    assert_close(table.weight, twin.weight)


def test_complex_gradients_are_measured_clipped_and_applied():
    model = nn.Linear(4, 4, dtype=torch.complex64)
    twin, rows = copy.deepcopy(model), torch.randn(3, 4, dtype=torch.complex64) * 9
    stepper = Stepper(model, {"clip": {"norm": 1.0}}, optimizer=torch.optim.SGD(model.parameters()))
    stepper.backward(model(rows).abs().mean())
    twin(rows).abs().mean().backward()
    norm = nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
    torch.optim.SGD(twin.parameters()).step()
    assert stepper.step().grad_norm == pytest.approx(norm.item())
    assert_close(model.weight, twin.weight)


def normed():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


def floats(model):
    return {name: t.clone() for name, t in model.state_dict().items() if t.is_floating_point()}


@pytest.mark.filterwarnings("ignore:.*skipped")
@pytest.mark.parametrize("name", ["adamw", "rmsprop"])
@pytest.mark.parametrize("factor", [float("nan"), float("inf")])
def test_a_skipped_batch_leaves_the_running_statistics_as_they_were(name, factor):
    stepper = Stepper(model := normed(), {"optimizer": {"name": name}})
    for seed in range(2):
        before = floats(model)
        assert update(stepper, seed, factor).skipped
        assert_same_bits(floats(model), before)
        update(stepper, seed)


@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_bare_optimizer_leaves_no_nan_in_its_layers_statistics():
    optimizer = stepwell.AdamW((model := normed()).parameters())
    for factor in (1, float("nan"), 1, float("nan")):
        model(torch.randn(8, 4) * factor).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert all(each.isfinite().all() for each in model.buffers())


def test_lazy_layers_get_over_a_first_batch_of_nan():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())
    stepper = Stepper(model, {}, optimizer=stepwell.AdamW(model.parameters()))
    assert update(stepper, 0, float("nan")).skipped
    assert model[1].running_var.tolist() == [1] * 4


def test_averaged_has_the_buffers_ema_also_after_a_resume_and_in_an_export(tmp_path):
    recipe = {"optimizer": {"lr": 0.1, "ema_decay": 0.8}}
    theirs = AveragedModel(normed(), multi_avg_fn=get_ema_multi_avg_fn(0.8), use_buffers=True)
    theirs.update_parameters(normed())
    for seed in range(4):
        stepper = Stepper(model := normed(), recipe)
        with Checkpoints(tmp_path / "run", {"model": model, "stepper": stepper}) as checkpoints:
            checkpoints.resume()
            update(stepper, seed)
            checkpoints.save(seed + 1)
        theirs.update_parameters(model)
    before = floats(model)
    with stepper.averaged():
        assert_close(averages := floats(model), floats(theirs.module))
        model(torch.randn(8, 4))
    assert_same_bits(floats(model), before)
    stepwell.export_checkpoint(tmp_path / "run", tmp_path / "out", ema=True)
    exported = load_file(tmp_path / "out/model.safetensors")
    assert_same_bits({name: exported[name] for name in averages}, averages)


def test_the_emas_warm_up_takes_its_power():
    options = {"lr": 0.1, "ema_decay": 0.99, "ema_warmup": True, "ema_power": 0.75}
    stepper, expected = Stepper(model := normed(), {"optimizer": options}), floats(model)
    for step in range(1, 5):
        update(stepper, step)
        expected = {k: expected[k].lerp(v, step**-0.75) for k, v in floats(model).items()}
    with stepper.averaged():
        assert_close(floats(model), expected)


def test_a_muon_groups_own_options_reach_the_rule_that_it_gets():
    ours, theirs = (nn.Parameter(torch.ones(4, 4)) for _ in "ab")
    own = {"lr": 0.2, "betas": (0.8, 0.9), "eps": 1e-2}
    muon = stepwell.Muon([{"params": [ours], "use_muon": False, **own}], lr=0.02)
    adamw = torch.optim.AdamW([theirs], weight_decay=0.1, **own)
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn(4, 4)
        muon.step()
        adamw.step()
    assert_close(ours, theirs)


@pytest.mark.parametrize("bits", [32, 8])
def test_ademamix_goes_on_from_bitsandbytes_state(bits):
    theirs, ours = (nn.Parameter(torch.zeros(64, 128)) for _ in "ab")
    original = bitsandbytes.optim.AdEMAMix([theirs], optim_bits=bits)
    for step in range(6):
        if step == 5:
            optimizer = stepwell.AdEMAMix([ours], optim_bits=bits)
            optimizer.load_state_dict(copy.deepcopy(original.state_dict()))
            theirs.data.zero_()
        ours.grad = theirs.grad = torch.randn(64, 128)
        original.step()
    optimizer.step()
    assert (ours - theirs).norm() < (1e-4 if bits == 32 else 0.05) * theirs.norm()


def test_older_keys_of_verl_and_torchtitan_are_read(tmp_path):
    sft = {"model": {"partial_pretrain": "m"}, "optim": {"lr": 1.0, "warmup_steps_ratio": 0.2}}
    rates = map(stepwell.load_recipe(sft, total_steps=100).lr_at, (10, 60))
    assert list(rates) == pytest.approx([0.5, 0.5])
    actor = {"actor": {"grad_clip": 0.5, "optim": {"lr": 1.0, "total_training_steps": -1}}}
    assert stepwell.load_recipe(actor).clip.norm == 0.5
    titan = {"optimizer": {"lr": 1.0}, "training": {"warmup_steps": 4, "steps": 14, "max_norm": 1}}
    (path := tmp_path / "job.json").write_text(json.dumps(titan))
    expected = [(k + 1) / 5 if k < 4 else 1 - (k - 4) / 10 for k in range(14)]
    assert list(map(stepwell.load_recipe(path).lr_at, range(14))) == pytest.approx(expected)
