import jupytext
import pytest

from notebooks.render import SCRIPTS, execute


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_runs_draws_and_matches_its_rendered_copy(script):
    notebook, stored = execute(script), jupytext.read(script.with_suffix(".ipynb"))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert [cell.source for cell in notebook.cells] == [cell.source for cell in stored.cells], "run `make notebooks`"
    if script.stem.startswith("01"):
        printed = "".join(output.get("text", "") for output in outputs)
        assert "the energy rose" in printed
        assert "the curve falls: True\nthe gradient disagrees" in printed
