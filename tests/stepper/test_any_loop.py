"""A Stepper's calls in any order, beside a plain torch loop that follows the manual."""

import contextlib
import copy

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from torch import nn
from torch.testing import assert_close

from stepwell import Checkpoints, Stepper, TrainingError

RECIPE = {
    "optimizer": {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-3},
    "schedule": {"name": "multistep", "milestones": [2, 5], "factor": 0.5},
    "clip": {"norm": 0.7},
    "no_decay": "nothing",
}
WINDOWS = st.lists(st.tuples(st.sampled_from([0, 1, 2, 5]), st.booleans()), min_size=1, max_size=4)
ENDINGS = st.sampled_from(["exhausted", "zip", "held zip", "break"])


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
    model[0].requires_grad_(False)
    return model


def loss_of(model, rows):
    return (model(rows) - rows[:, :1]).square().mean()


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stepper = Stepper(network(), RECIPE, batches_per_epoch=4)
        self.plain = network()
        self.optimizer = torch.optim.AdamW(self.plain.parameters(), weight_decay=0.1, eps=1e-3)
        self.scheduler_step = self.tokens = self.batches = self.steps = 0
        self.generator = torch.Generator().manual_seed(0)
        self.forget()

    def forget(self):
        self.optimizer.zero_grad()
        self.loss, self.loose, self.windows, self.uncounted = None, 0, 0, None

    def rows(self, count):
        return torch.randn(count, 3, generator=self.generator, dtype=torch.float64)

    def add(self, rows):
        loss = loss_of(self.plain, rows)
        loss.backward()
        self.loss = loss.item() + (self.loss or 0)

    def count_window(self):
        if self.uncounted is not None:
            self.tokens += self.uncounted[0]
            self.batches += self.uncounted[1]
            self.windows, self.uncounted = self.windows + 1, None

    @rule(plan=WINDOWS, ending=ENDINGS, stop=st.integers(0, 3))
    def window(self, plan, ending, stop):
        self.count_window()
        batches = [self.rows(size) for size, _ in plan]
        stop = min(stop, len(plan) - 1) if ending == "break" else len(plan) - 1
        used = [batches[i] for i in range(stop + 1) if plan[i][1]]
        total, kept = sum(map(len, batches)), sum(map(len, used))
        if ending == "held zip" and not plan[-1][1]:
            ending = (
                "zip"  # a held window whose last pass never came cannot be told from a live one
            )

        def loop():
            window = self.stepper.accumulate(batches, weight=len)
            self.held = window if ending == "held zip" else None
            pairs = zip(range(len(plan)), window, strict=False) if "zip" in ending else None
            for index, batch in pairs or enumerate(window):
                if plan[index][1]:
                    self.stepper.backward(loss_of(self.stepper.model, batch))
                if ending == "break" and index == stop:
                    break

        if 0 < kept < total and (self.loose or self.windows):
            with pytest.raises(TrainingError, match="added to earlier gradients"):
                loop()
                self.stepper.step()
            with pytest.raises(TrainingError, match="added to earlier gradients"):
                self.stepper.step()
            self.zero_grad()
            return
        loop()
        if kept:
            self.add(torch.cat(used))
        self.uncounted = kept, len(batches)
        if ending == "exhausted":
            self.count_window()

    @precondition(lambda self: vars(self).get("held") is None or self.uncounted is None)
    @rule(size=st.integers(1, 3))
    def backward_outside_a_window(self, size):
        self.count_window()
        self.stepper.backward(loss_of(self.stepper.model, rows := self.rows(size)))
        self.add(rows)
        self.loose += 1

    @precondition(lambda self: not (self.loose or self.windows or self.uncounted))
    @rule(fail_at=st.integers(0, 2))
    def run_out_of_memory(self, fail_at):
        with contextlib.suppress(MemoryError):
            for index, batch in enumerate(self.stepper.accumulate([self.rows(2)] * 3, len)):
                self.stepper.backward(loss_of(self.stepper.model, batch))
                if index == fail_at:
                    raise MemoryError
        self.zero_grad()

    @rule()
    def zero_grad(self):
        self.held = None
        self.stepper.zero_grad()
        self.forget()

    @rule(advance=st.booleans(), lr=st.sampled_from([None, None, 0.01]))
    def step(self, advance, lr):
        self.count_window()
        self.batches += self.loose or not self.windows
        rate = lr or 0.05 * 0.5 ** sum(self.scheduler_step >= m for m in (2, 5))
        self.optimizer.param_groups[0]["lr"] = rate
        norm = nn.utils.clip_grad_norm_(self.plain.parameters(), 0.7).item()
        self.optimizer.step()
        self.scheduler_step, self.steps = self.scheduler_step + advance, self.steps + 1
        report = self.stepper.step(lr=lr, advance=advance)
        assert (report.step, report.tokens_seen) == (self.steps, self.tokens)
        assert report.epoch == self.batches / 4
        expected = rate, norm, float("nan") if self.loss is None else self.loss
        assert (report.lr, report.grad_norm, report.loss) == pytest.approx(expected, nan_ok=True)
        self.forget()

    @precondition(lambda self: not (self.loose or self.windows or self.uncounted))
    @rule(layer=st.sampled_from([0, 2]))
    def freeze_or_unfreeze(self, layer):
        if self.plain[2 - layer].weight.requires_grad:
            for model in (self.plain, self.stepper.model):
                model[layer].requires_grad_(not model[layer].weight.requires_grad)

    @precondition(lambda self: not (self.loose or self.windows or self.uncounted))
    @rule()
    def restart(self):
        weights, state = self.stepper.model.state_dict(), copy.deepcopy(self.stepper.state_dict())
        self.stepper = Stepper(network(), RECIPE, batches_per_epoch=4)
        self.stepper.model.load_state_dict(weights)
        self.stepper.load_state_dict(state)

    @invariant()
    def the_weights_are_the_plain_loops(self):
        for ours, theirs in zip(
            self.stepper.model.parameters(), self.plain.parameters(), strict=True
        ):
            assert (ours - theirs).abs().max() < 1e-7


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(
    max_examples=40,
    stateful_step_count=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
)


def test_a_step_may_stand_inside_the_loop_after_the_last_backward():
    stepper, norms = Stepper(model := nn.Linear(1, 1, bias=False), {}), []
    for value in stepper.accumulate([1.0, 3.0], tokens=float):
        stepper.backward(model.weight * value)
        if stepper.syncing:
            norms.append(stepper.step().grad_norm)
    assert (norms, stepper.tokens_seen) == ([2], 4)


def test_zero_grad_inside_a_window_leaves_the_update_to_the_rest():
    stepper = Stepper(model := nn.Linear(1, 1, bias=False), {})
    for value in stepper.accumulate([100.0, 1.0, 3.0], tokens=float):
        stepper.backward(model.weight * value)
        if value == 100:
            stepper.zero_grad()
    assert (stepper.step().grad_norm, stepper.tokens_seen) == (pytest.approx(2), 4)


def test_a_window_of_plain_backward_calls_is_counted_whole():
    stepper = Stepper(model := nn.Linear(1, 1, bias=False), {})
    for value in stepper.accumulate([1.0, 3.0], tokens=float):
        (model.weight * value / 2).backward()
    report = stepper.step(losses=[torch.tensor(1.0), torch.tensor(2.0)])
    assert (report.grad_norm, report.tokens_seen, report.loss) == (2, 4, 1.5)


def test_a_window_that_was_given_up_cannot_be_taken_up_again():
    stepper = Stepper(nn.Linear(1, 1), {})
    next(old := stepper.accumulate([1, 2]))
    stepper.zero_grad()
    next(new := stepper.accumulate([3, 4]))
    with pytest.raises(TrainingError, match="given up"):
        next(old)
    assert (stepper.syncing, next(new)) == (False, 4)


@pytest.mark.parametrize("length", [{"batches_per_epoch": 3}, {"steps_per_epoch": 3}])
@pytest.mark.parametrize("own_backward", [False, True])
def test_saving_by_epochs_needs_no_accumulate(tmp_path, length, own_backward):
    stepper = Stepper(model := nn.Linear(1, 1), {}, **length)
    backward = torch.Tensor.backward if own_backward else stepper.backward
    with Checkpoints(tmp_path, {"model": model, "stepper": stepper}, every_epochs=1) as saves:
        for _ in range(7):
            backward(model(torch.ones(1)).sum())
            report = stepper.step()
            assert report.epoch == stepper.epoch
            saves.save_if_due(report.step)
    assert sorted(p.name for p in tmp_path.iterdir()) == [f"checkpoint-{n}" for n in (3, 6, 7)]


def test_several_modules_share_one_norm_and_have_their_own_groups():
    recipe = {**RECIPE, "groups": [{"match": "train.*", "lr_scale": 0.5}]}
    joined, parts = network().requires_grad_(), network().requires_grad_()
    stepper = Stepper({"train": parts[0], "head": parts[2]}, recipe)
    rows = torch.ones(2, 3, dtype=torch.float64)
    stepper.backward(stepper.model["head"](stepper.model["train"](rows).tanh()).mean())
    joined(rows).mean().backward()
    norm = nn.utils.get_total_norm([param.grad for param in joined.parameters()])
    assert_close(stepper.step().grad_norm, norm.item())
    groups = [(g["param_names"], g["lr_scale"]) for g in stepper.optimizer.param_groups]
    assert groups == [(["train.weight", "train.bias"], 0.5), (["head.weight", "head.bias"], 1)]


@pytest.mark.parametrize(
    ("model", "message"),
    [([network()], "a list; give a module, or name several"), ({}, "empty"), ({"a.b": 1}, "dot")],
)
def test_what_is_no_module_is_refused(model, message):
    with pytest.raises(TrainingError, match=message):
        Stepper(model, {})
