"""A checkpoint's files, in a local folder or on the Hugging Face Hub."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from energy_models.errors import InputError

MAX_JSON_BYTES = 16 * 2**20
_WEIGHTS = "model.safetensors"


class Checkpoint:
    """A folder that exists, or else a name such as facebook/dinov2-small, whose files the Hub's client caches."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.name = os.fspath(source)
        path = Path(self.name).expanduser()
        self.folder = path if self.name and path.is_dir() else None
        if path.is_file():
            raise InputError(f"{self.name}: is a file. Give the folder that holds config.json and {_WEIGHTS}.")
        named = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
        if self.folder is None and not named:
            raise InputError(f"{self.name}: no such folder, and no Hugging Face name such as facebook/dinov2-small.")

    def json(self, name: str, *, required: bool = True) -> dict[str, Any]:
        """A JSON file's table. It is empty if an optional file is absent."""
        path = self._find(name, required)
        if path is None:
            return {}
        with self._reading(name):
            if path.stat().st_size > MAX_JSON_BYTES:
                raise ValueError(f"it is over the limit of {MAX_JSON_BYTES:,} bytes")
            table = json.loads(path.read_bytes())
            if not isinstance(table, dict):
                raise ValueError("it holds no JSON object")
        return table

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, np.ndarray]:
        """The stored arrays whose names are wanted, from one file or several."""
        names = [_WEIGHTS]
        if self._find(_WEIGHTS, required=False) is None:
            shards = self.json(f"{_WEIGHTS}.index.json", required=False).get("weight_map")
            if not shards or not isinstance(shards, dict):
                raise InputError(f"{self.name}: has no {_WEIGHTS}. Pickles such as pytorch_model.bin are never loaded.")
            names = sorted({Path(str(shard)).name for shard in shards.values()})
        found: dict[str, np.ndarray] = {}
        for name in names:
            path = self._find(name, required=True)
            with self._reading(name), safetensors.safe_open(str(path), "numpy") as file:
                found |= {key: file.get_tensor(key) for key in filter(wanted, file.keys())}
        return found

    def _find(self, name: str, required: bool) -> Path | None:
        path = self._download(name) if self.folder is None else self.folder / name
        if path is not None and path.is_file():
            return path
        if required:
            raise InputError(f"{self.name}: has no {name}.")
        return None

    def _download(self, name: str) -> Path | None:
        import huggingface_hub

        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the client raises kinds of its own, and of its HTTP library
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"{self.name}: is no folder, and Hugging Face did not give its {name}: {cause}") from error

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError) as error:
            raise InputError(f"{self.name}: cannot read {name}: {error}") from None
