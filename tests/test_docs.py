"""Runs the Python blocks of the README and the manual: in order, in one namespace per page.

A block that can't run everywhere has `<!-- not run: the reason -->` on the line above its fence,
and only its syntax is checked.
"""

import ast
import importlib.util
import re
import sys
import textwrap
import types
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parent.parent
OPTIONAL = {"equinox", "flax", "keras", "onnx", "optax", "orbax", "safetensors", "torch"}
BLOCK = re.compile(
    r"^(?P<not_run> *<!-- not run: [^\n]+ -->\n)? *```python\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text(encoding="utf-8")
]


def runnable_blocks(page):
    text = page.read_text(encoding="utf-8")
    matches = list(BLOCK.finditer(text))
    assert len(matches) == text.count("```python"), "a Python block has a malformed fence"
    for match in matches:
        # Blank lines in front give tracebacks the page's own line numbers.
        above = "\n" * text.count("\n", 0, match.start("code"))
        tree = ast.parse(above + textwrap.dedent(match["code"]), str(page))
        if not match["not_run"]:
            yield tree


def imported_names(tree):
    """Every part of every imported name, so that `jax_cudnn.equinox` counts as Equinox."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in [getattr(node, "module", ""), *(alias.name for alias in node.names)]:
                yield from ("flax" if p in ("nnx", "linen") else p for p in name.split("."))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    blocks = list(runnable_blocks(page))
    for name in OPTIONAL.intersection(name for block in blocks for name in imported_names(block)):
        if importlib.util.find_spec(name) is None:
            pytest.skip(f"{name} is not installed")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    # Dataclasses look up the module that defines them.
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with jax.default_matmul_precision("highest"):
        for block in blocks:
            exec(compile(block, str(page), "exec"), vars(module))
