"""MkDocs hooks: the reference from each `__all__`, and a page for each example."""

from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

import stepwell

ROOT = Path(__file__).parents[1]
MODULES = ["stepwell", "stepwell.rule", "stepwell.dialects"]
MODULES += [
    f"stepwell.integrations.{n}"
    for n in ("transformers", "trl", "lightning", "verl", "axolotl", "torchtitan")
]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for suffix, language in {"py": "python", "sbatch": "sh"}.items():
        for script in ROOT.glob(f"examples/*.{suffix}"):
            text = f"# `{script.name}`\n\n```{language}\n{script.read_text('utf-8')}```\n"
            files.append(File.generated(config, f"examples/{script.name}.md", content=text))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Links to `../examples/` work on GitHub. On the site they lead to the pages made above."""
    for script in ROOT.glob("examples/*.*"):
        markdown = markdown.replace(
            f"](../examples/{script.name})", f"](examples/{script.name}.md)"
        )
    return markdown + _reference() if page.file.src_uri == "reference.md" else markdown


def _reference() -> str:
    """The source is read, not imported, since an integration needs its trainer installed."""
    package, parts = griffe.load("stepwell", search_paths=[ROOT / "src"]), []
    for module in MODULES:
        names = set(package.modules_collection[module].exports)
        if module != "stepwell":
            names -= set(stepwell.__all__)
        parts.append(f"## `{module}`")
        for name in sorted(names, key=str.lower):
            parts.append(f"::: {module}.{name}")
    return "\n\n".join(["", *parts])
