"""The CPU seconds of a run so short that nearly all of it is overhead, and of a sweep of four such runs.

python benchmarks/run_overhead.py [--against OTHER_CHECKOUT]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SMALL = "et-images --steps 20 --model.dim 16"
OTHER = "--seed 1 --optimizer.learning-rate 0.003"


def cpu_seconds(checkout: Path, command: str, cache: str) -> float:
    """Of one command in a fresh process, whose compiled programs are kept under `cache`."""
    inherited = {name: value for name, value in os.environ.items() if "COMPILATION_CACHE" not in name}
    environment = inherited | {"XDG_CACHE_HOME": cache, "PYTHONPATH": os.fspath(checkout.resolve())}
    with tempfile.TemporaryDirectory() as scratch:
        words, before = [sys.executable, "-m", "energy_models", *command.split(), "--out", "out"], os.times()
        done = subprocess.run(words, cwd=scratch, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="OTHER_CHECKOUT", help="also time one run of this source")
    other, here = parser.parse_args().against, Path(__file__).parents[1]
    print("| Command | Cache | CPU seconds |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as caches:
        rows = [
            ("One run", "empty", here, f"train {SMALL}", "run"),
            ("A sweep of four seeds", "empty", here, f"sweep {SMALL} --over seed=0,1,2,3", "sweep"),
            ("Another seed and learning rate", "the first run's", here, f"train {SMALL} {OTHER}", "run"),
            *([(f"One run of {other}", "empty", other, f"train {SMALL}", "other")] if other else []),
        ]
        for name, state, checkout, command, cache in rows:
            print(f"| {name} | {state} | {cpu_seconds(checkout, command, f'{caches}/{cache}'):.1f} |", flush=True)


if __name__ == "__main__":
    main()
