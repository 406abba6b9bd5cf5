import ast
import re
from pathlib import Path

import pytest
from support import python

import stepwell

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


def test_importing_loads_no_extra_and_no_compiler():
    loaded = python("import sys, stepwell; print(*sys.modules)").split()
    assert not {"numba", "transformers", "typer", "torch._dynamo", "triton", "pydantic"} & set(
        loaded
    )


def test_the_manuals_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / (file or page.name)
            assert target.exists(), (page, file)
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w-]", "", each.lower().replace(" ", "-")) for each in headings]
            assert not anchor or anchor in slugs, (page, anchor)


def test_every_public_name_is_there():
    scope = {}
    exec("from stepwell import *", scope)
    assert set(stepwell.__all__) <= scope.keys() & set(dir(stepwell))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    """A page's blocks are one program, and say what they expect in assertions of their own."""
    monkeypatch.chdir(tmp_path)
    text = page.read_text(encoding="utf-8")
    for name, content in re.findall(r"```yaml\n# (\S+)\n(.*?)```", text, re.DOTALL):
        Path(name).write_text(content)
    program = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "assert " in program
    exec(compile(program, str(page), "exec"), {"__name__": __name__})


def test_the_page_of_errors_quotes_real_messages():
    texts = "\n".join(
        str(node.value)
        for file in ROOT.glob("src/**/*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str | bytes)
    )
    page = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    quotes = re.findall(r"^\| `(.*?)` \|", page, re.MULTILINE)
    assert quotes
    assert [quote for quote in quotes if quote not in texts] == []
