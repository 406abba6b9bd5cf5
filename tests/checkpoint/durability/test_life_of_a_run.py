"""Seeded lives of a run, against a plain model of what must still exist."""

import itertools
import math
import random
import re
from contextlib import suppress
from dataclasses import dataclass

import pytest
from safetensors.torch import load, load_file
from writers import Filled

import stepwell
from stepwell import Best, CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore::stepwell.StepwellWarning")
EVERY = 4


@dataclass
class Saved:
    value: float
    """Of every weight. No two states have the same, except for infinity."""
    loss: float | None
    best: Best | None


def wanted(saved, keep, best, keep_every):
    steps = sorted(saved)
    losses = {step: each.loss for step, each in saved.items() if each.loss is not None}
    if not steps or (best and not losses):
        return set(steps)
    kept = set(steps[-keep:]) | set([s for s in steps if math.isfinite(saved[s].value)][-1:])
    if best:
        kept |= set(sorted(losses, key=losses.get, reverse=best.mode == "max")[: best.count])
    for multiple in range(keep_every, steps[-1] + 1, keep_every) if keep_every else ():
        kept.add(min(step for step in steps if step >= multiple))
    return kept


class Life:
    def __init__(self, place, seed, folder):
        self.place, self.random, self.folder = place, random.Random(seed), folder
        self.saved, self.abandoned, self.notes = {}, set(), set()
        self.values = itertools.count(1)
        self.start()

    def start(self, at=None):
        choice = self.random.choice
        self.best = choice([None, Best("loss"), Best("loss", "max", 2)])
        self.rule = choice([1, 2]), self.best, choice([None, 10])
        options = dict(zip(["keep", "keep_best", "keep_every"], self.rule, strict=True))
        self.model, self.background = Filled(count=1), choice([False, True])
        self.run = self.place.checkpoints(
            self.model, every=EVERY, background=self.background, **options
        )
        self.step = self.run.resume(at and f"{self.place.root}/checkpoint-{at}")
        assert self.step == (at or max(self.saved, default=0))
        assert self.model.value == (self.saved[self.step].value if self.step else 0)
        self.base, self.loss, self.is_owed = self.step, None, False

    def committed(self):
        names = self.place.names()
        found = filter(None, (re.fullmatch(r"(checkpoint-(\d+))/manifest.json", n) for n in names))
        return {int(each[2]) for each in found if f"{each[1]}/.deleting" not in names}

    def after_a_commit(self):
        """The model's side of it. Gives the checkpoints that must stay."""
        for step in [step for step in self.saved if step > self.base]:
            self.abandoned.add(self.saved.pop(step).value)
        self.saved[self.step] = Saved(self.model.value, self.loss, self.best)
        self.base, self.is_owed = self.step, False
        return wanted(self.saved, *self.rule)

    def expect(self, steps):
        assert self.committed() == steps
        self.saved = {step: self.saved[step] for step in steps}

    def weights(self, step):
        self.place.checkpoints(model := Filled(count=1)).resume(
            f"{self.place.root}/checkpoint-{step}"
        )
        return model.value

    def advance(self):
        self.step += self.random.choice([1, 1, 3])
        self.model.fill(math.inf if self.random.random() < 0.2 else next(self.values))
        self.loss = self.random.random() if self.random.random() < 0.7 else None
        if self.loss is not None:
            self.run.log(self.step, {"loss": self.loss})

    def train(self):
        before = self.step
        self.advance()
        path, self.is_owed = self.run.save_if_due(self.step), True
        assert bool(path) == (self.step // EVERY > before // EVERY)
        self.run.wait()
        if path:
            self.expect(self.after_a_commit())

    def save_then_evaluate(self):
        self.advance()
        self.run.save(self.step)
        self.run.wait()
        self.expect(self.after_a_commit())
        if self.best and self.loss is None:
            self.saved[self.step].loss = self.random.random()
            self.run.log(self.step, {"loss": self.saved[self.step].loss})
            self.run.close()
            self.start()

    def fail(self):
        """The store refuses every change from some point on, and the run is started again."""
        if max(self.saved, default=0) > self.base:
            return
        self.advance()
        changes, first = itertools.count(), self.random.randrange(14)
        failing = self.place.before_each_change(lambda: next(changes) >= first)
        with failing, suppress(CheckpointError):
            self.run.save(self.step)
            self.run.wait()
        kept = self.after_a_commit() if self.step in self.committed() else set(self.saved)
        assert kept <= self.committed()
        self.expect(self.committed())
        self.kill()

    def kill(self):
        """The next job gets the folder as it is now."""
        self.place, files = self.place.another(), self.place.contents()
        for name in files.keys() - {".lease"}:
            self.place.write(name, files[name])
        self.run.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)
        self.start()

    def close(self):
        self.run.close()
        if self.is_owed:
            self.expect(self.after_a_commit())

    def restart(self):
        self.close()
        self.start()

    def go_back(self):
        self.close()
        self.start(self.random.choice(sorted(self.saved) or [None]))

    def prune(self):
        self.close()
        if self.saved:
            self.place.call(stepwell.prune_checkpoints, 1, keep_every=7)
            self.expect(wanted(self.saved, 1, self.recorded_best(), 7))
        self.start()

    def recorded_best(self):
        return next((s.best for _, s in sorted(self.saved.items(), reverse=True) if s.best), None)

    def export(self):
        best, steps = self.recorded_best(), sorted(self.saved)
        cases = {False: steps[-1]} if steps else {}
        if best and (losses := {s: e.loss for s, e in self.saved.items() if e.loss is not None}):
            cases[True] = (max if best.mode == "max" else min)(losses, key=losses.get)
        for flag, step in cases.items():
            out = self.folder / f"export-{next(self.values)}"
            (file,) = self.place.call(stepwell.export_checkpoint, out, best=flag)
            assert load_file(file)["0"][0] == self.saved[step].value

    def add_a_file(self):
        if self.saved:
            self.notes.add(note := f"note {next(self.values)}".encode())
            folder = f"checkpoint-{self.random.choice(sorted(self.saved))}"
            self.place.write(f"{folder}/evaluation/{len(self.notes)}.txt", note)

    def check(self):
        assert self.committed() == self.saved.keys()
        names = self.place.names()
        weights = (self.place.read(n) for n in names if n.endswith("model.safetensors"))
        values = {load(each)["0"][0].item() for each in weights if each}
        assert self.abandoned | {each.value for each in self.saved.values()} <= values
        assert self.notes == {self.place.read(name) for name in names if ".txt" in name}


EVENTS = [Life.train] * 7 + [Life.save_then_evaluate] * 2
EVENTS += [Life.fail, Life.kill, Life.restart, Life.go_back, Life.prune, Life.export]
EVENTS += [Life.add_a_file]


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_nothing_that_must_exist_is_lost(place, seed, tmp_path):
    for number in range(1 if "://" in place.root else 10):
        life = Life(place.another(), 100 * seed + number, tmp_path / str(number))
        for _ in range(40):
            life.random.choice(EVENTS)(life)
            life.check()
        life.restart()
        assert {s: life.weights(s) for s in life.saved} == {
            s: e.value for s, e in life.saved.items()
        }
        life.close()
