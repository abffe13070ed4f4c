import json

import jax
import numpy as np
import pytest

from energy_models import cli
from energy_models.kernels import checking, store
from energy_models.selftest import kernels, running, verdict
from energy_models.selftest.checks import compared
from energy_models.selftest.reference import reference_checks, stored


@pytest.fixture(autouse=True)
def _no_setup(monkeypatch):
    monkeypatch.setattr("energy_models.training.devices.start_jax", lambda **_: None)


@pytest.fixture
def only_the_store(monkeypatch):
    """Leaves one kernel, and the checks of the devices and the checkpoint."""
    for name in ("reference_checks", "verdict_checks"):
        monkeypatch.setattr(running, name, list)
    monkeypatch.setattr(kernels, "check_kernels", lambda _: [])
    monkeypatch.setattr(kernels, "OTHERS", {"store": kernels.OTHERS["Hopfield store in blocks"]})
    monkeypatch.setattr(kernels, "_TIMED_CALLS", 0)


def selftest(tmp_path, status):
    (tmp_path / "scratch").mkdir()
    assert cli.main(["selftest", "--out", str(tmp_path / "out.json"), "--folder", str(tmp_path / "scratch")]) == status
    assert not list((tmp_path / "scratch").iterdir())
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["ok"] == (status == 0)
    return result, [check["name"] for check in result["checks"] if not check["ok"]]


def test_a_fault_in_a_kernel_fails_it(only_the_store, tmp_path, monkeypatch, capsys):
    fold = store.fold_blocks
    monkeypatch.setattr(store, "fold_blocks", lambda add, start, patterns, mask: fold(add, start, patterns[:-99], mask))
    result, failed = selftest(tmp_path, status=1)
    printed = capsys.readouterr()
    assert (failed, len(result["checks"]), json.loads(printed.out)) == (["kernel: store"], 3, result)
    assert "the selftest failed: kernel: store." in printed.err
    assert result["timing"]["kernels"]["store"]["share_of_matmul_rate"] > 0


def test_the_shipped_values_are_the_authors(reference):
    for name, values in stored().items():
        np.testing.assert_equal(values, {key: reference(name)[key] for key in values})


@pytest.mark.slow
def test_the_reference_values_hold():
    assert [check.ok for check in reference_checks()] == [True] * 5


@pytest.mark.parametrize("found", [np.nan, np.ones(2), 1.1, None])
def test_a_result_that_is_wrong_or_missing_fails_its_check(found):
    assert compared("right", lambda: ([1.0, 2.0], [1.0, 2.0]), 0.01).ok
    assert not compared("wrong", lambda: ([2.0, found], [2.0, 1.0]), 0.01).ok


@pytest.mark.parametrize("flags", [["--out", "notes.txt"], ["--out", "."], ["--folder", "absent"]])
def test_a_wrong_path_is_refused_at_once(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert cli.main(["selftest", *flags]) == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_this_device_passes(tmp_path):
    result, _ = selftest(tmp_path, status=0)
    assert all("seconds" in timing for timing in result["timing"]["kernels"].values())


@pytest.mark.slow
@pytest.mark.parametrize("bits", [7, 10])
def test_a_device_that_rounds_its_products_passes(bits, rounded_products):
    checking.check_kernel.cache_clear()
    with rounded_products(bits):
        jax.clear_caches()
        checks = [*reference_checks(), *verdict.verdict_checks(), *kernels.kernel_checks()]
    jax.clear_caches()
    assert [check for check in checks if not check.ok] == []
