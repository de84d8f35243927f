"""The project's own rules: the direction of imports, and docs that match the code."""

import ast
import re
import runpy

import pytest
from support.driving import ROOT, SMOL

FRONT_ENDS = [
    f"entropy_sampler.{name}"
    for name in ("commands", "console", "bench", "sampler", "service", "tuning")
]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("llama_capi", ["entropy_sampler", "llama_cpp"]),
        ("entropy_sampler/sampling", ["llama_capi", "entropy_sampler.engine", *FRONT_ENDS]),
        ("entropy_sampler/text", ["entropy_sampler.engine", *FRONT_ENDS]),
        ("entropy_sampler/provision", ["entropy_sampler.engine", *FRONT_ENDS]),
        ("entropy_sampler/engine", FRONT_ENDS),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    imported = set()
    for path in (ROOT / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {prefix + alias.name for alias in node.names}
    assert imported
    assert [name for name in imported if name.startswith(tuple(forbidden))] == []


def test_the_settings_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts/settings_table.py"))
    page = "".join(path.read_text("utf-8") for path in script["PAGES"])
    assert "`--top-n-future`" in page
    assert script["updated"](page) == page, "run scripts/settings_table.py"


def test_the_python_example_runs(smol, monkeypatch, capsys):
    monkeypatch.setenv("ENTROPY_SAMPLER_MODEL", SMOL)
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/usage.md").read_text("utf-8"), re.S)
    exec(code, {})
    assert capsys.readouterr().out.endswith(" rows\n")
