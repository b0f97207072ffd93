"""A run's folder: its log, and the state that it resumes from. docs/finetuning.md describes the format."""

import csv
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from litcache.errors import LitCacheError, first_line
from litcache.files import replacing

FORMAT = "litcache.training"
VERSION = 1

STATE_FILE = "training_state.safetensors"
LOG_FILE = "logs/metrics.csv"

Metrics = dict[str, float]


class TrainingState(NamedTuple):
    step: int
    tensors: dict[str, Tensor]
    history: list[Metrics]  # the rows of the log
    scaler: dict[str, Any]  # of float16 training


class RunFolder:
    def __init__(self, path: Path, resume: bool) -> None:
        """Refuses a folder that holds anything but, with `resume`, an earlier part of a run. Writes nothing."""
        self.path = path
        if path.exists() and not path.is_dir():
            raise LitCacheError(f"out_dir {path} is a file. Choose another path.")
        found = {entry.name for entry in path.iterdir()} if path.exists() else set()
        resumable = STATE_FILE in found or all(name == "logs" or _is_temporary(name) for name in found)
        if found and not (resume and resumable):
            cause = f"has no {STATE_FILE} to resume from" if resume else "is not empty"
            remedy = "Choose another, or delete it" + "; to carry on that run, add --resume" * resumable
            raise LitCacheError(f"out_dir {path} {cause}. {remedy}.")

    def read_state(self, identity: Mapping[str, Any]) -> TrainingState | None:
        path = self.path / STATE_FILE
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata()
                if metadata["format"] != FORMAT or int(metadata["version"]) > VERSION:
                    raise LitCacheError(f"{path} is from a newer litcache, or another program. Upgrade litcache.")
                for name, then in json.loads(metadata["identity"]).items():
                    if (now := json.loads(json.dumps(identity.get(name, then)))) != then:
                        change = "other " + name if name.endswith(("data", "weights")) else f"{name} {then}, not {now}"
                        raise LitCacheError(f"The run in {self.path} had {change}. Use the same, or a new out_dir.")
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
                return TrainingState(
                    int(metadata["step"]), tensors, *(json.loads(metadata[x]) for x in ("history", "scaler"))
                )
        except (SafetensorError, OSError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise LitCacheError(f"{path} is damaged ({first_line(error)}). Start again in a new out_dir.") from error

    def write_state(self, state: TrainingState, identity: Mapping[str, Any]) -> None:
        described = {"identity": identity, "history": state.history, "scaler": state.scaler}
        metadata = {"format": FORMAT, "version": str(VERSION), "step": str(state.step)}
        try:
            with replacing(self.path / STATE_FILE) as temporary:
                save_file(state.tensors, temporary, metadata | {k: json.dumps(v) for k, v in described.items()})
        except SafetensorError as error:
            raise LitCacheError(f"Cannot write in {self.path}: {first_line(error)}. Make room, and resume.") from error

    def start_log(self, columns: Sequence[str], history: Sequence[Metrics]) -> None:
        """Forgets whatever a killed run did after it last saved."""
        self._columns = columns
        for entry in self.path.iterdir() if self.path.exists() else ():
            if _is_temporary(entry.name):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        with replacing(self.path / LOG_FILE) as temporary, temporary.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(history)

    def log(self, row: Metrics) -> None:
        with (self.path / LOG_FILE).open("a", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)


def _is_temporary(name: str) -> bool:
    """Ours end so, and those of safetensors begin so."""
    return name.startswith(".") and (name.endswith(".tmp") or name.startswith(".tmp"))
