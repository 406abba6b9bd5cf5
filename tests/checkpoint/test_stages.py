"""Runs that go on with a new schedule, other trained parameters or a changed model."""

import copy
import random
from collections import defaultdict

import numpy as np
import prodigyopt
import pytest
import torch
from matrix import RULES
from models import llama
from support import assert_same_bits
from torch import nn
from torch.optim import lr_scheduler
from torch.testing import assert_close

import stepwell
from stepwell import CheckpointError, Checkpoints, DataLoader, Stepper, StepwellWarning

FIRST = {"optimizer": {"lr": 1e-2}, "schedule": {"name": "cosine", "total_steps": 4}}
SECOND = {
    "optimizer": {"lr": 3e-3},
    "schedule": {"name": "linear", "total_steps": 5, "warmup_steps": 2},
}


class Tagger(nn.Module):
    def __init__(self, words=70, classes=3, seed=0, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.body = nn.Embedding(words, 64), nn.Linear(64, 8)
        self.head = nn.Linear(8, classes)
        self.to(dtype)

    def forward(self):
        return self.head(self.body(self.embed.weight).tanh()).float().square().sum()


def train(model, optimizer, steps, scheduler=None):
    rates = []
    for _ in range(steps):
        rates.append([group["lr"] for group in optimizer.param_groups])
        model().backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler and scheduler.step()
    return rates


def advance(stepper, checkpoints=None, until=None):
    rates = []
    while not stepper.done and stepper.step_count != until:
        stepper.backward(stepper.model())
        rates.append(stepper.step().lr)
        checkpoints and checkpoints.save(stepper.step_count)
    return rates


def states_of(model, optimizer):
    states = {name: optimizer.state.get(param, {}) for name, param in model.named_parameters()}
    return copy.deepcopy(states)


def first_stage(root, model=None):
    stepper = Stepper(model := model or Tagger(), FIRST)
    with Checkpoints(root, {"model": model, "stepper": stepper}) as checkpoints:
        advance(stepper, checkpoints)
    return stepper


@pytest.mark.parametrize("elsewhere", [True, False])
def test_a_new_schedule_starts_once_on_the_old_moments(tmp_path, elsewhere):
    def second_stage(root, until):
        stepper = Stepper(model := Tagger(seed=1), SECOND)
        with Checkpoints(root, {"model": model, "stepper": stepper}) as checkpoints:
            checkpoints.resume(tmp_path / "first" if elsewhere else None, restart=["schedule"])
            return advance(stepper, checkpoints, until), stepper

    first = first_stage(tmp_path / "first")
    root = tmp_path / ("second" if elsewhere else "first")
    legs = [second_stage(root, until) for until in (4, 6, None, None)]
    rates = [stepwell.load_recipe(SECOND).lr_at(k) for k in range(5)]
    assert [each for each, _ in legs] == [[], rates[:2], rates[2:], []]
    for rate in rates:
        first.backward(first.model())
        first.step(lr=rate)
    last = legs[-1][1]
    assert (last.step_count, last.schedule_step) == (9, 5)
    assert_same_bits(last.model.state_dict(), first.model.state_dict())


def test_a_third_stage_in_the_same_folder_starts_its_schedule_too(tmp_path):
    first_stage(tmp_path)
    for total in (2, 3):
        stepper = Stepper(model := Tagger(), {**FIRST, "schedule": {"total_steps": total}})
        with Checkpoints(tmp_path, {"model": model, "stepper": stepper}) as checkpoints:
            checkpoints.resume(restart=["schedule"])
            assert len(advance(stepper, checkpoints)) == total


def test_a_new_schedule_ends_the_old_ones_weight_decay(tmp_path):
    decaying = {"weight_decay_shape": "linear", "final_weight_decay": 0.5}
    for options, restart in ((decaying, []), ({"keep_saved": True}, ["schedule"])):
        recipe = {"optimizer": {"weight_decay": 0.1}, "schedule": {"total_steps": 2, **options}}
        stepper = Stepper(model := Tagger(), recipe)
        with Checkpoints(tmp_path, {"model": model, "stepper": stepper}) as checkpoints:
            checkpoints.resume(restart=restart)
            advance(stepper, checkpoints)
    assert (stepper.step_count, stepper.optimizer.param_groups[0]["weight_decay"]) == (4, 0.1)


SCHEDULERS = {
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 4),
    "warm-up": lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1, total_iters=3),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    "ours": lambda optimizer: stepwell.Scheduler(optimizer, {"schedule": SECOND["schedule"]}),
}


def hand_written(kind, scheduler, lr=1e-2, model=None, groups=None):
    model = model or Tagger()
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = kind(groups or trained, lr=lr)
    return {"model": model, "optimizer": optimizer, "lr": SCHEDULERS[scheduler](optimizer)}


def train_by_hand(state, steps):
    return train(state["model"], state["optimizer"], steps, state["lr"])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stepwell.AdamW])
@pytest.mark.parametrize(
    ("then", "now", "name"),
    [("cosine", "warm-up", "lr"), ("cycle", "cosine", "schedule"), ("cosine", "ours", "schedule")],
)
def test_any_scheduler_restarts_at_its_own_rates(tmp_path, kind, then, now, name):
    train_by_hand(first := hand_written(kind, then), 4)
    folder = Checkpoints(tmp_path / "first", first).save(4)
    second, fresh = hand_written(kind, now, 3e-3), hand_written(kind, now, 3e-3)
    Checkpoints(tmp_path / "second", second).resume(folder, restart=[name])
    moments = [states_of(each["model"], each["optimizer"]) for each in (first, second)]
    assert_same_bits(*moments)
    assert train_by_hand(second, 4) == train_by_hand(fresh, 4)
    assert second["optimizer"].param_groups[0]["betas"] == (0.9, 0.999)


def test_a_new_optimizer_goes_on_along_the_old_schedule(tmp_path):
    train_by_hand(first := hand_written(torch.optim.AdamW, "cosine"), 2)
    Checkpoints(tmp_path, first).save(2)
    Checkpoints(tmp_path, second := hand_written(stepwell.Lion, "cosine")).resume(
        restart="optimizer"
    )
    assert not any(second["optimizer"].state.values())
    assert train_by_hand(second, 2) == train_by_hand(first, 2)


def test_data_restarts_once_though_the_script_keeps_asking(tmp_path):
    def run(dataset, **options):
        with Checkpoints(tmp_path, {"loader": (loader := DataLoader(dataset))}) as checkpoints:
            step = checkpoints.resume(**options)
            index = int(next(iter(loader)))
            checkpoints.save(step + 1)
            return index

    run(range(5))
    assert [run(range(9), restart=["data"]) for _ in range(2)] + [run(range(9))] == [0, 1, 2]
    assert [run(range(size), restart=["data"]) for size in (9, 7, 7)] == [3, 0, 1]


def test_a_model_may_grow_again_in_the_same_folder(tmp_path):
    Checkpoints(tmp_path, {"model": Tagger()}).save(0)
    for step in (1, 2):
        with Checkpoints(tmp_path, {"model": Tagger(70 + step)}) as checkpoints:
            with pytest.warns(StepwellWarning, match="new rows"):
                assert checkpoints.resume(strict=False) == step - 1
            checkpoints.save(step)


def test_another_tools_checkpoint_has_no_position_for_the_data(tmp_path):
    optimizer = torch.optim.AdamW((model := Tagger()).parameters())
    train(model, optimizer, 1)
    (folder := tmp_path / "checkpoint-1").mkdir()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    torch.save(optimizer.state_dict(), folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 1}')
    state = {"model": model, "optimizer": optimizer, "data": DataLoader(range(4))}
    checkpoints = Checkpoints(tmp_path / "ours", state)
    with pytest.warns(StepwellWarning, match="does not hold"):
        with pytest.raises(CheckpointError, match=r'no position.*restart=\["data"\]'):
            checkpoints.resume(folder)
        assert checkpoints.resume(folder, restart=["data"]) == 1


def test_a_restarted_module_gets_fresh_moments_from_an_optimizer_that_goes_on(tmp_path):
    def build(seed):
        both = nn.ModuleDict({"model": Tagger(seed=seed), "critic": Tagger(seed=seed + 1)})
        both.forward = lambda: both["model"]() + both["critic"]()
        return both, {**both, "optimizer": stepwell.AdamW(both.parameters())}

    (old, first), (new, second) = build(0), build(2)
    train(old, first["optimizer"], 1)
    Checkpoints(tmp_path, first).save(1)
    Checkpoints(tmp_path, second).resume(restart=["critic"])
    assert_same_bits(new["critic"].state_dict(), Tagger(seed=3).state_dict())
    assert not any(states_of(new["critic"], second["optimizer"]).values())
    assert_same_bits(*(states_of(each["model"], each["optimizer"]) for each in (first, second)))


def test_an_adapter_goes_on_over_a_base_with_more_words(tmp_path):
    def build(words):
        model = Tagger()
        model.embed = nn.Embedding(words, 64).requires_grad_(False)
        return {"model": model, "stepper": Stepper(model, FIRST)}

    first, second = build(70), build(72)
    checkpoints = Checkpoints(tmp_path, first, trainable_only=True)
    advance(first["stepper"], checkpoints, 1)
    with pytest.warns(StepwellWarning, match=r"frozen, at other values: embed.weight$"):
        Checkpoints(tmp_path, second).resume(strict=False)
    assert_same_bits(second["model"].body.state_dict(), first["model"].body.state_dict())


def test_a_misspelt_name_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"'shedule'.*did you mean 'schedule'"):
        Checkpoints(tmp_path, {"stepper": Stepper(Tagger(), {})}).resume(restart=["shedule"])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stepwell.AdamW])
def test_a_grown_model_trains_as_if_its_new_rows_had_never_had_a_gradient(tmp_path, kind):
    old, new = Tagger(), Tagger(75, classes=2, seed=1)
    new.extra, old.gone = nn.Linear(2, 2), nn.Linear(2, 2)
    train(old, before := kind(old.parameters(), lr=1e-2), 3)
    folder = Checkpoints(tmp_path / "a", {"model": old, "optimizer": before, "n": {}}).save(3)
    reference, optimizer = copy.deepcopy(new), kind(new.parameters(), lr=1e-2)
    checkpoints = Checkpoints(tmp_path / "b", {"model": new, "optimizer": optimizer, "new": {}})
    with pytest.raises(CheckpointError), pytest.warns(StepwellWarning, match="also holds 'n'"):
        checkpoints.resume(folder)
    with pytest.warns(StepwellWarning) as told:
        assert checkpoints.resume(folder, strict=False) == 3
    assert str(told.pop().message).split("; ")[1:] == [
        "not taken: 'n', gone.bias, gone.weight",
        "started afresh: 'new', head.weight, head.bias, extra.weight, extra.bias",
        "with new rows: embed.weight",
    ]
    torchs = torch.optim.AdamW(reference.parameters(), lr=1e-2)
    for name in ("embed.weight", "body.weight", "body.bias"):
        earlier, param = old.get_parameter(name), reference.get_parameter(name)
        param.data[: len(earlier)] = earlier.data
        torchs.state[param]["step"] = torch.tensor(3.0)
        for key in ("exp_avg", "exp_avg_sq"):
            torchs.state[param][key] = torch.zeros_like(param)
            torchs.state[param][key][: len(earlier)] = before.state[earlier][key]
    train(new, optimizer, 2), train(reference, torchs, 2)
    assert_close(new.state_dict(), reference.state_dict())


OTHERS = {
    "torch's Adafactor": lambda params, **_: torch.optim.Adafactor(params),
    "master copies": lambda params, **_: stepwell.MasterCopies(torch.optim.AdamW(params)),
}


@pytest.mark.parametrize(
    ("rule", "bits", "dtype"),
    [(rule, 32, torch.bfloat16) for rule in (*RULES, *OTHERS)]
    + [("AdamW", 8, torch.bfloat16), ("AdamW", 4, torch.bfloat16), ("AdamW", 16, torch.float16)],
)
def test_every_rule_keeps_its_old_rows_state(tmp_path, rule, bits, dtype):
    def build(words, seed):
        model = Tagger(words, classes=words * 60, seed=seed, dtype=dtype)
        options = {"state_bits": bits, "ema_decay": 0.9, "backend": "reference"}
        return {"model": model, "optimizer": (RULES | OTHERS)[rule](model.parameters(), **options)}

    (old, before), (new, after) = (
        (first := build(70, 0)).values(),
        (second := build(75, 1)).values(),
    )
    old.forward = lambda: sum(p.float().square().sum() for p in old.parameters())
    train(old, before, 2)
    fresh, folder = copy.deepcopy(new), Checkpoints(tmp_path / "a", first).save(2)
    with pytest.warns(StepwellWarning, match="new rows: embed.weight, head.weight, head.bias$"):
        Checkpoints(tmp_path / "b", second).resume(folder, strict=False)
    for then, now, start in zip(*(each.parameters() for each in (old, new, fresh)), strict=True):
        assert_same_bits(now.data, torch.cat([then.data, start.data[len(then) :]]))
        assert before.state[then].keys() == after.state[now].keys()
        for key, value in before.state[then].items():
            corner = tuple(map(slice, value.shape))
            assert_same_bits(after.state[now][key][corner], value, key)
        if rule in RULES:
            for read in (stepwell.Optimizer.master, stepwell.Optimizer.average):
                assert_same_bits(read(after, now)[len(then) :], start.data[len(then) :].float())
    train(new, after, 1)
    assert (new.embed.weight[70:] - fresh.embed.weight[70:]).abs().max() < 0.5


def test_transformers_resized_embeddings_go_on_under_a_stepper(tmp_path):
    def step(stepper):
        ids = torch.arange(stepper.model.config.vocab_size)[None, -8:]
        stepper.backward(stepper.model(input_ids=ids, labels=ids).loss)
        stepper.step()

    step(first := Stepper(old := llama(tie_word_embeddings=True), FIRST))
    Checkpoints(tmp_path, {"model": old, "stepper": first}).save(1)
    words, new = old.config.vocab_size, llama(tie_word_embeddings=True)
    table = new.resize_token_embeddings(words + 3, mean_resizing=False).weight
    second, rows = Stepper(new, SECOND), table.data[words:].clone()
    checkpoints = Checkpoints(tmp_path, {"model": new, "stepper": second})
    with pytest.warns(StepwellWarning, match="new rows: model.embed_tokens.weight, lm_head.weight"):
        checkpoints.resume(restart=["schedule"], strict=False)
    earlier = old.lm_head.weight
    assert_same_bits(table.data, torch.cat([earlier.data, rows]))
    moments = second.optimizer.state[table]["exp_avg"]
    assert_same_bits(moments[:words], first.optimizer.state[earlier]["exp_avg"])
    step(second)
    assert type(new).from_pretrained(checkpoints.save(2)).config.vocab_size == words + 3


def test_weights_alone_take_what_fits_from_any_file(tmp_path):
    torch.save((old := Tagger()).state_dict(), tmp_path / "old.pt")
    checkpoints = Checkpoints(tmp_path / "b", {"model": (new := Tagger(72, classes=2, seed=1))})
    head = new.head.weight.data.clone()
    with pytest.warns(StepwellWarning, match="afresh: head.weight"):
        checkpoints.resume(tmp_path / "old.pt", weights_only=True, strict=False)
    assert_same_bits(
        [new.embed.weight.data[:70], new.head.weight.data], [old.embed.weight.data, head]
    )


def without(part, seed=0):
    model = Tagger(seed=seed)
    model.get_submodule(part).requires_grad_(False)
    return model


def test_a_stepper_freezes_and_unfreezes_at_a_resume(tmp_path):
    def second_stage(until):
        stepper = Stepper(model := without("body", seed=1), SECOND)
        with Checkpoints(tmp_path / "b", {"model": model, "stepper": stepper}) as checkpoints:
            checkpoints.resume(tmp_path / "a", restart=["schedule"])
            advance(stepper, checkpoints, until)
        return stepper

    first = first_stage(tmp_path / "a", without("embed"))
    told = "no longer trained: body.bias, body.weight; newly trained: embed.weight"
    with pytest.warns(StepwellWarning, match=told):
        second_stage(6)
    second = second_stage(None)
    first.model.embed.requires_grad_(True), first.model.body.requires_grad_(False)
    for k in range(5):
        first.backward(first.model())
        first.step(lr=second.recipe.lr_at(k))
    assert_same_bits(second.model.state_dict(), first.model.state_dict())


@pytest.mark.parametrize("kind", [torch.optim.AdamW, stepwell.AdamW])
def test_an_unfrozen_group_joins_the_schedule_where_it_is(tmp_path, kind):
    train_by_hand(first := hand_written(kind, "cosine", model=without("embed")), 2)
    Checkpoints(tmp_path, first).save(2)
    model = Tagger(seed=1)
    rest = [*model.body.parameters(), *model.head.parameters()]
    groups = [{"params": rest}, {"params": [model.embed.weight], "lr": 1e-3}]
    second = hand_written(kind, "cosine", model=model, groups=groups)
    with pytest.warns(StepwellWarning, match="newly trained: embed.weight$"):
        Checkpoints(tmp_path, second).resume()
    assert_close(train_by_hand(second, 2), [[r, r / 10] for (r,) in train_by_hand(first, 2)])
    assert [int(each["step"]) for each in states_of(model, second["optimizer"]).values()] == [
        2,
        *[4] * 4,
    ]


@pytest.mark.parametrize("kind", [stepwell.Prodigy, prodigyopt.Prodigy])
def test_an_unfrozen_group_shares_prodigys_step_size(tmp_path, kind):
    old, new = without("embed"), Tagger()
    before = kind([*old.body.parameters(), *old.head.parameters()])
    with Checkpoints(tmp_path, {"model": old, "optimizer": before}) as checkpoints:
        train(old, before, 5)
        checkpoints.save(5)
    rest = [*new.body.parameters(), *new.head.parameters()]
    after = kind([{"params": [new.embed.weight]}, {"params": rest}])
    with pytest.warns(StepwellWarning, match="newly trained"):
        Checkpoints(tmp_path, {"model": new, "optimizer": after}).resume()
    assert float(before.param_groups[0]["d"]) > 1e-6
    assert [float(g["d"]) for g in after.param_groups] == [float(before.param_groups[0]["d"])] * 2


def test_a_trainable_parameter_that_the_optimizer_lost_is_refused(tmp_path):
    Checkpoints(tmp_path, hand_written(torch.optim.AdamW, "cosine")).save(0)
    model = Tagger()
    state = hand_written(torch.optim.AdamW, "cosine", model=model, groups=[model.embed.weight])
    with pytest.raises(CheckpointError, match=r"trained body.bias, .* as well"):
        Checkpoints(tmp_path, state).resume()


def plain_values():
    return {
        "counts": defaultdict(int, best=np.inf, sums=torch.zeros(2), inner={"rows": [1]}),
        "nested": {"generator": np.random.default_rng(2)},
        "tensor": torch.zeros(3, dtype=torch.bfloat16),
        "leaf": torch.zeros((), requires_grad=True),
        "array": np.zeros(2),
        "torch": torch.Generator().manual_seed(1),
        "numpy": np.random.default_rng(1),
        "legacy": np.random.RandomState(1),
        "python": random.Random(1),
    }


def use(state):
    counts = state["counts"]
    counts[len(counts)] += 1
    counts.pop("best", None)
    counts["sums"] += torch.rand(2, generator=state["torch"])
    counts["inner"]["rows"].append(state["python"].gauss())
    counts["inner"]["rows"].append(state["legacy"].normal())
    state["tensor"] += state["numpy"].normal()
    state["leaf"].data += 1
    state["array"] += state["nested"]["generator"].random()
    return repr([state[name] for name in ("counts", "tensor", "leaf", "array")])


@pytest.mark.parametrize("background", [False, True])
def test_plain_values_are_restored_in_place(tmp_path, background):
    use(first := plain_values())
    with Checkpoints(tmp_path, first, background=background) as checkpoints:
        checkpoints.save(1)
        expected = use(first)
    second = plain_values()
    held, sums = dict(second), second["counts"]["sums"]
    Checkpoints(tmp_path, second).resume()
    assert use(held) == expected
    assert held["counts"]["sums"] is sums


@pytest.mark.parametrize(
    ("now", "message"),
    [(torch.zeros(4), r"shape \[3\], and is now .* \[4\]"), ({}, "and is now a dict")],
)
def test_a_plain_value_of_another_form_is_refused(tmp_path, now, message):
    Checkpoints(tmp_path, {"value": torch.zeros(3)}).save(1)
    with pytest.raises(CheckpointError, match=message):
        Checkpoints(tmp_path, {"value": now}).resume()
    with pytest.raises(CheckpointError, match=r"is a int; .* keep its values in a dict"):
        Checkpoints(tmp_path, {"value": 3})
