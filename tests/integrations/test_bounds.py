import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def versions(lines, operator):
    return {
        each.name.lower(): Version(specifier.version)
        for each in map(Requirement, lines)
        for specifier in each.specifier
        if specifier.operator == operator
    }


def pins(name):
    lines = (ROOT / name).read_text().splitlines()
    return versions((line for line in lines if not line.startswith("#")), "==")


def test_each_lower_bound_is_a_version_that_is_installed_and_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    extras = [optional[name] for name in optional.keys() - {"dev", "docs"}]
    bounds = versions([line for each in (project["dependencies"], *extras) for line in each], ">=")
    tested = pins("constraints.txt") | pins("constraints-lowest.txt")
    del bounds["torch"]  # PyPI has older releases only as CUDA builds of several GB
    assert bounds == {name: tested.get(name) for name in bounds}
