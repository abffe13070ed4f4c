"""A slider in a running notebook, served on loopback."""

import os
import secrets
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

pytestmark = pytest.mark.slow
CELL = """import energy_models as em
em.plot.sliders(lambda step: em.descend(lambda g: g**2, 1.0, steps=3, step=step), step=[0.1, 0.2, 1.5])"""
PICTURE = ".jp-RenderedImage img"


@pytest.fixture
def address(page, tmp_path):
    """Of a notebook of one cell, on a server that keeps all its files in `tmp_path`."""
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python"}}
    nbformat.write(
        nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)], metadata=kernel), tmp_path / "a.ipynb"
    )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port, token = probe.getsockname()[1], secrets.token_hex()
    folders = ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR")
    environment = os.environ | {name: str(tmp_path / name) for name in folders}
    environment |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[2])}
    options = f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --port-retries=0 --expose-app-in-browser"
    options += " --LanguageServerManager.autodetect=False --LabApp.extension_manager=readonly"
    with (tmp_path / "server.log").open("w") as log:
        command = [sys.executable, "-m", "notebook", *options.split()]
        server = subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=log, stderr=log)
    try:
        while "is running at" not in (said := (tmp_path / "server.log").read_text()):
            assert server.poll() is None, said
            page.wait_for_timeout(200)
        yield f"http://127.0.0.1:{port}/notebooks/a.ipynb?token={token}"
    finally:
        page.goto("about:blank")
        server.terminate()  # it stops its kernels first
        try:
            server.wait(timeout=20)
        except subprocess.TimeoutExpired:  # it can hang if a kernel was still starting
            server.kill()
            server.wait()


def command(page, name):
    page.evaluate("name => jupyterapp.commands.execute(name).then(() => {})", name)


def test_a_moved_slider_redraws_and_the_saved_notebook_keeps_that_picture(page, address, tmp_path):
    page.goto(address)
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'")
    command(page, "notebook:run-all-cells")
    first = page.get_attribute(PICTURE, "src")

    page.click(".noUi-base", position={"x": 3, "y": 2})  # the left end of the rail
    page.wait_for_function("([picture, old]) => document.querySelector(picture)?.src !== old", arg=[PICTURE, first])
    moved = page.get_attribute(PICTURE, "src")
    assert page.inner_text(".widget-readout") == "0.1"

    command(page, "docmanager:save")
    outputs = nbformat.read(tmp_path / "a.ipynb", 4).cells[0].outputs
    (saved,) = (output.data for output in outputs if "image/png" in output.get("data", {}))
    assert set(saved) == {"image/png", "text/plain"}  # beside a widget's type, a viewer would not show it
    assert moved.strip().endswith(saved["image/png"].strip())

    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.goto(address)
    page.wait_for_selector(PICTURE)
    assert page.get_attribute(PICTURE, "src").strip() == moved.strip()
