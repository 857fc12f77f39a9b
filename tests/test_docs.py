"""The parts of docs/ that are generated."""

import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


def test_the_reference_page_is_fresh():
    maker = runpy.run_path(str(DOCS / "make_spec_page.py"))
    assert maker["PAGE"].read_text(encoding="utf-8") == maker["page"](), "Run docs/make_spec_page.py"


@pytest.mark.slow
def test_the_example_scripts_are_fresh():
    exported = runpy.run_path(str(DOCS / "make_examples.py"))["scripts"]()
    assert len(exported) == 3
    assert {path: path.read_text() for path in DOCS.glob("examples/*.py")} == exported, "Run docs/make_examples.py"
