"""The examples in the README, the docs and the docstrings run, and the docs' links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import jax
import pytest

import jaxlayout

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def keeping_the_devices(update):
    """JAX 0.7.2 refuses to set the number of devices again, even to the number that it has."""
    return lambda name, value: None if (name, value) == ("jax_num_cpu_devices", 8) else update(name, value)


WITH_EXAMPLES = [p for p in PAGES if EXAMPLE.search(p.read_text("utf-8")) and p.name != "recipes.md"]
"""test_recipes.py runs that page."""


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda p: p.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jax.config, "update", keeping_the_devices(jax.config.update))
    text, names = page.read_text("utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], page, "exec"), names)


def test_docstrings():
    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(jaxlayout.__path__, "jaxlayout.")]
    results = [
        doctest.testmod(module, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE) for module in modules
    ]
    assert sum(r.attempted for r in results) > 0 and sum(r.failed for r in results) == 0


def anchors(page):
    headings = re.findall(r"^#+ (.+)", EXAMPLE.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links():
    for page in PAGES:
        text = EXAMPLE.sub("", page.read_text("utf-8"))
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            assert not anchor or anchor in anchors(target), f"{page.name} links to {path}#{anchor}"
    assert all(f"docs/{page.name}" in PAGES[0].read_text("utf-8") for page in PAGES[1:])


@pytest.mark.slow
def test_the_api_reference_is_up_to_date():
    script = runpy.run_path(str(ROOT / "docs" / "api.py"))
    assert script["PAGE"].read_text("utf-8") == script["reference"](), "Run: python docs/api.py"
