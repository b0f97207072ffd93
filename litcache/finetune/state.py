"""A run's folder: its log, and the state that it resumes from. docs/formats.md describes the format."""

import csv
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from litcache.checkpoint.hub import TRAINING_STATE_FILE
from litcache.errors import LitCacheError, first_line
from litcache.files import replacing

FORMAT = "litcache.training"
VERSION = 1

LOG_FILE = "logs/metrics.csv"
WEIGHTS_PREFIX = "weights."

Metrics = dict[str, float]


class TrainingState(NamedTuple):
    """The state is all that a run needs to carry on after `step` steps."""

    step: int
    tensors: dict[str, Tensor]  # the trained weights, and the optimiser's moments and counts
    history: list[Metrics]  # the rows of the log
    scaler: dict[str, Any]  # the gradient scaler of float16 training

    def weights(self) -> dict[str, Tensor]:
        """The trained weights, by their names in the objective."""
        names = [name for name in self.tensors if name.startswith(WEIGHTS_PREFIX)]
        return {name.removeprefix(WEIGHTS_PREFIX): self.tensors[name] for name in names}


class RunFolder:
    """This is `out_dir`, where a run keeps its log and its state."""

    def __init__(self, path: Path, resume: bool) -> None:
        """The folder must be empty or, with `resume`, hold an earlier part of a run. Nothing is written yet."""
        self.path = path
        self._columns: Sequence[str] = ()
        if path.exists() and not path.is_dir():
            raise LitCacheError(f"out_dir {path} is a file. Choose another path.")
        found = {entry.name for entry in self._entries()}
        resumable = TRAINING_STATE_FILE in found or all(name == "logs" or _is_temporary(name) for name in found)
        if found and not (resume and resumable):
            cause = f"has no {TRAINING_STATE_FILE} to resume from" if resume else "is not empty"
            resuming = "; to carry on that run, add --resume" if resumable else ""
            raise LitCacheError(f"out_dir {path} {cause}. Choose another, or delete it{resuming}.")

    def read_state(self, identity: Mapping[str, Any]) -> TrainingState | None:
        """Returns None if nothing is saved, and refuses the state of a run with another `identity`."""
        path = self.path / TRAINING_STATE_FILE
        if not path.exists():
            return None
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata()
                if metadata["format"] != FORMAT or int(metadata["version"]) > VERSION:
                    raise LitCacheError(f"{path} is from a newer litcache, or another program. Upgrade litcache.")
                self._check_same_run(json.loads(metadata["identity"]), identity)
                return TrainingState(
                    step=int(metadata["step"]),
                    tensors={name: file.get_tensor(name) for name in file.keys()},  # noqa: SIM118  (not a dict)
                    history=json.loads(metadata["history"]),
                    scaler=json.loads(metadata["scaler"]),
                )
        except (SafetensorError, OSError, KeyError, TypeError, ValueError, AttributeError) as error:
            raise LitCacheError(f"{path} is damaged ({first_line(error)}). Start again in a new out_dir.") from error

    def write_state(self, state: TrainingState, identity: Mapping[str, Any]) -> None:
        metadata = {
            "format": FORMAT,
            "version": str(VERSION),
            "step": str(state.step),
            "identity": json.dumps(identity),
            "history": json.dumps(state.history),
            "scaler": json.dumps(state.scaler),
        }
        try:
            with replacing(self.path / TRAINING_STATE_FILE) as temporary:
                save_file(state.tensors, temporary, metadata)
        except SafetensorError as error:
            raise LitCacheError(f"Cannot write in {self.path}: {first_line(error)}. Make room.") from error

    def start_log(self, columns: Sequence[str], history: Sequence[Metrics]) -> None:
        """Writes the log anew from `history`, and so forgets whatever a killed run did after it last saved."""
        self._columns = columns
        self._remove_temporaries()
        with replacing(self.path / LOG_FILE) as temporary, temporary.open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(history)

    def log(self, row: Metrics) -> None:
        with (self.path / LOG_FILE).open("a", newline="") as file:
            csv.DictWriter(file, self._columns).writerow(row)

    def _entries(self) -> list[Path]:
        return list(self.path.iterdir()) if self.path.exists() else []

    def _remove_temporaries(self) -> None:
        for entry in self._entries():
            if not _is_temporary(entry.name):
                continue
            if entry.is_dir():
                shutil.rmtree(entry)
            else:
                entry.unlink()

    def _check_same_run(self, saved: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
        # A run from before kv_cache could be chosen does not name one.
        for name, then in {"kv_cache": "exact", **saved}.items():
            now = json.loads(json.dumps(identity.get(name, then)))  # as it would have been saved: a tuple as a list
            if now not in (then, [then]):  # lora_targets may be the same string, alone or in a list
                is_digest = name.endswith(("data", "weights"))
                change = f"other {name}" if is_digest else f"{name} {then}, not {now}"
                raise LitCacheError(f"The run in {self.path} had {change}. Use the same, or a new out_dir.")


def _is_temporary(name: str) -> bool:
    """Our temporary files are named `.NAME.tmp`, and those of safetensors `.tmpNAME`."""
    return name.startswith(".") and (name.endswith(".tmp") or name.startswith(".tmp"))
