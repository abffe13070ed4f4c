import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

# VmHWM, unlike ru_maxrss, does not start from the parent's peak.
READ_ALL = """
import pathlib, re, sys
import numpy as np
from energy_models.data import open_images, take
train = open_images(sys.argv[1]).splits["train"]
for start in range(0, len(train), 100):
    take(train, np.arange(start, start + 100))
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's memory accounting")
@pytest.mark.parametrize("name", ["a.npy", "a.npz", "data_batch_1.bin"])
def test_ten_times_the_images_take_little_more_memory(tmp_path, name):
    path = tmp_path / name
    peaks = []
    for count in (3_000, 30_000):
        images = np.zeros((count, 32, 32, 3), np.uint8)
        if name == "a.npy":
            np.save(path, images)
        elif name == "a.npz":
            np.savez_compressed(path, images=images)
        else:
            path.write_bytes(bytes(count * 3073))
        peaks.append(int(subprocess.check_output([sys.executable, "-c", READ_ALL, path])))
    path.unlink()
    assert peaks[1] < 1.5 * peaks[0]
