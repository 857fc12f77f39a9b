import nbformat
import pytest

from workbench.cli.lab import CELL, starter_notebook
from workbench.errors import UserError


def test_a_notebook_is_used_again_only_while_it_has_the_cell_and_none_is_overwritten(tmp_path):
    first = starter_notebook(tmp_path)
    notebook = nbformat.read(first, 4)
    assert (first.name, notebook.cells[0].source) == ("workbench.ipynb", CELL)

    notebook.cells.insert(0, nbformat.v4.new_code_cell("mine = 1"))
    nbformat.write(notebook, first)
    assert starter_notebook(tmp_path) == first

    notebook.cells[1].source += ".spec"
    nbformat.write(notebook, first)
    (tmp_path / "workbench-2.ipynb").write_text("damaged")
    assert starter_notebook(tmp_path).name == "workbench-3.ipynb"
    assert nbformat.read(first, 4) == notebook
    assert (tmp_path / "workbench-2.ipynb").read_text() == "damaged"


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(UserError, match=r"Cannot write .*nowhere.*another folder"):
        starter_notebook(tmp_path / "nowhere")
