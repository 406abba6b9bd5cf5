"""The package as its users get it: from a wheel or a git URL, with only what it declares."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROGRAM = """
import importlib.util, sys, torch, stepwell
assert stepwell.__file__.startswith(sys.prefix) and not importlib.util.find_spec("transformers")
model = torch.nn.Linear(99, 99).bfloat16()
stepper = stepwell.Stepper(model, {"learning_rate": 1, "max_steps": 2})
stepper.backward(model.weight.sum())
stepwell.Checkpoints("run", {"model": model, "stepper": stepper}).save(stepper.step().step)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def link_requirements(name, extras, site, seen):
    """What `name` needs, from this environment, since installing torch again takes minutes."""
    for needed in map(Requirement, distribution(name).requires or ()):
        applies = not needed.marker or any(
            needed.marker.evaluate({"extra": e}) for e in ("", *extras)
        )
        if applies and (key := (needed.name.lower(), *sorted(needed.extras))) not in seen:
            seen.add(key)
            found = distribution(needed.name)
            for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(found.locate_file(top))
            link_requirements(needed.name, needed.extras, site, seen)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_works_with_its_own_dependencies_and_writes_nowhere_else(tmp_path, source):
    tree, env, home, work = (tmp_path / name for name in ("tree", "env", "home", "work"))
    shutil.copytree(ROOT / "src", tree / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tree)
    pip = sys.executable, "-m", "pip", "--quiet"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", tree, "--wheel-dir", tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = "git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
        for arguments in (["init"], ["add", "."], ["commit", "--message", "all"]):
            run(*git, *arguments)
        package = f"git+{tree.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", env)
    run(*pip, "--python", env / "bin/python", "install", "--no-deps", package)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": env}))
    link_requirements("stepwell", (), site, set())

    home.mkdir(), work.mkdir()
    before = sorted(os.walk(site / "stepwell"))
    run("chmod", "-R", "a-w", site / "stepwell", home)  # which root ignores; hence the listing
    options = {"cwd": work, "env": {"HOME": str(home), "PATH": "", "HF_HUB_OFFLINE": "1"}}
    try:
        run(env / "bin/python", "-c", PROGRAM, **options)
        assert run(env / "bin/stepwell", "verify", "run", **options).startswith("ok: ")
        link_requirements("stepwell", ["train"], site, set())
        out = run(
            env / "bin/stepwell", "train", "--steps=2", "--sample-tokens=2", "--json", **options
        )
        assert json.loads(out)["step"] == 2
        assert sorted(os.walk(site / "stepwell")) == before
        kernels = home / ".cache/stepwell/kernels"
        written = {path for path in home.rglob("*") if path.parent != kernels}
        assert written <= {kernels, *kernels.parents}
    finally:
        run("chmod", "-R", "u+w", site / "stepwell", home)
