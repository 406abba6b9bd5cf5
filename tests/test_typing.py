"""What an editor sees: written signatures, and examples that pass a type checker."""

import inspect
import re
import typing
from pathlib import Path

import pytest
from test_package import PAGES

import stepwell
from stepwell.rule import Scope
from stepwell.runtime.options import REQUIRED, Extras, SharedArguments, options_of

api = pytest.importorskip("mypy.api")

CONFIG = """
[mypy]
allow_redefinition = True
follow_imports = silent
ignore_missing_imports = True

[mypy-transformers.*,lightning.*,safetensors.*]
follow_imports = skip
"""
MISTAKES = """
import torch
import stepwell

model = torch.nn.Linear(2, 2)
stepper = stepwell.Stepper(model, {})
stepper.optimizer.master(model.weight).sum()
stepwell.Muon(model.parameters(), torch.tensor(0.1), split=[1, 1], max_skips=None, state_bits=8)
free = stepwell.ScheduleFreeAdamW(model.parameters())
stepwell.Stepper(model, {}, optimizer=free).optimizer.eval()
stepwell.AdamW(model.parameters(), lr="fast")  # wrong
stepwell.AdamW(model.parameters(), wieght_decay=0.1)  # wrong
stepwell.Lion(model.parameters())  # wrong
stepwell.SGD(model.parameters(), max_grad_norm="1")  # wrong
stepwell.Muon(model.parameters(), matrices="every")  # wrong
stepwell.Stepper(model, {}, optimizer=torch.optim.SGD(model.parameters())).optimizer.master  # wrong
"""


@pytest.mark.parametrize("kind", stepwell.list_optimizers().values())
def test_each_written_signature_is_that_of_its_rule(kind):
    function = vars(kind)["__init__"]
    assert Path(function.__code__.co_filename) == Path(inspect.getfile(kind))
    bare = type(function)(function.__code__, {}, None, function.__defaults__, function.__closure__)
    bare.__kwdefaults__ = function.__kwdefaults__
    _, _, *written, _ = inspect.signature(bare).parameters.values()
    assert [
        (
            each.name,
            REQUIRED if each.default is each.empty else each.default,
            each.kind is each.KEYWORD_ONLY,
        )
        for each in written
    ] == [
        (name, option.default, option.keyword_only)
        for name, option in options_of(kind.rule).items()
        if option.scope is not Scope.GROUP
    ]


def test_the_shared_arguments_are_the_shared_options():
    assert typing.get_type_hints(SharedArguments).keys() == {*options_of(Extras), "topology"}


@pytest.mark.slow
def test_mypy_passes_the_manuals_examples_and_finds_each_mistake(tmp_path):
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    for index, page in enumerate(PAGES):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        (tmp_path / f"page{index}_{page.stem.replace('-', '_')}.py").write_text("\n".join(blocks))
    (config := tmp_path / "mypy.ini").write_text(CONFIG)
    report, errors, _ = api.run([f"--config-file={config}", str(tmp_path)])
    found = set(re.findall(r"(\w+)\.py:(\d+): error", report))
    lines = enumerate(MISTAKES.splitlines(), 1)
    assert found == {("mistakes", str(at)) for at, line in lines if "# wrong" in line}, (
        report + errors
    )
