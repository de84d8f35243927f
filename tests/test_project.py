"""The project's own rules: declared packages, and docs that match the code."""

import ast
import re
import runpy
import sys
import tomllib
from importlib.metadata import packages_distributions
from itertools import chain

from support.driving import ROOT, SMOL

LINK = re.compile(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)")


def imports_in(folder):
    imported = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert imported
    return imported


def test_every_imported_package_is_declared():
    def normal(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [project["optional-dependencies"][name] for name in ("cluster", "profile", "tune")]
    declared = {*map(normal, chain(project["dependencies"], *extras))}
    ours = {"entropy_sampler", "llama_capi"}
    modules = {name.partition(".")[0] for folder in ours for name in imports_in(folder)}
    providers = packages_distributions()
    for module in modules - ours - sys.stdlib_module_names:
        assert declared & {*map(normal, providers[module])}, module


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/reference.py"))
    page = script["PAGE"].read_text("utf-8")
    assert "`--top-n-future`" in page
    assert script["updated"](page) == page, "run scripts/reference.py"


def test_the_python_examples_run(smol, monkeypatch, capsys):
    monkeypatch.setenv("ENTROPY_SAMPLER_MODEL", SMOL)
    first, second = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text("utf-8"), re.S
    )
    exec(first, {})
    assert capsys.readouterr().out.endswith(" rows\n")
    exec(second, {})
    assert len(capsys.readouterr().out.split()) > 5


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, link) for page in pages for link in LINK.findall(page.read_text("utf-8"))]
    assert len(links) > 20
    for page, (name, anchor) in links:
        target = page.parent / name if name else page
        assert target.exists(), (page.name, name)
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings], page.name
