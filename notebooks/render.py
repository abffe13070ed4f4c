"""Runs each numbered script in this folder as a notebook, and saves it with its figures as .ipynb."""

import os
from pathlib import Path

import jupytext
import nbclient

SCRIPTS = sorted(Path(__file__).parent.glob("[0-9]*.py"))


def execute(script):
    notebook = jupytext.read(script)
    environment = {**os.environ, "MPLBACKEND": "module://matplotlib_inline.backend_inline"}
    nbclient.NotebookClient(notebook, timeout=180, kernel_name="python3", record_timing=False).execute(env=environment)
    for number, cell in enumerate(notebook.cells):
        cell.id = str(number)  # random ids would change the file at every run
    return notebook


if __name__ == "__main__":
    for script in SCRIPTS:
        jupytext.write(execute(script), script.with_suffix(".ipynb"))
