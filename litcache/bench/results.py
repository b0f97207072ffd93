"""The folder that a bench writes."""

import importlib.util
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from litcache.bench.measure import Measurement
from litcache.bench.report import as_record
from litcache.bench.tasks import BenchTask
from litcache.errors import LitCacheError
from litcache.files import check_writable, replacing

_JSON = "bench.json"
_PLOTS = ("bench.png", "kept.png", "bars.png")


class ResultFolder:
    """bench.json and the plots. Making one checks that they can be written."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.can_plot = importlib.util.find_spec("matplotlib") is not None
        for name in (_JSON, *_PLOTS):
            if (path / name).exists() and not overwrite:
                raise LitCacheError(f"{path / name} exists. Choose another --out_dir, or add --overwrite.")
        check_writable(path / _JSON)

    def write_json(self, facts: Mapping[str, Any], rows: Sequence[Measurement]) -> Path:
        text = json.dumps({**facts, "rows": [as_record(row) for row in rows]}, indent=2)
        with replacing(self.path / _JSON) as temporary:
            temporary.write_text(text + "\n")
        return self.path / _JSON

    def write_plots(self, title: str, rows: Sequence[Measurement], mapped: BenchTask) -> list[Path]:
        """Returns the paths of the plots that it wrote."""
        if not self.can_plot:
            return []
        from litcache.bench import plots

        drawn = (plots.curves(rows, title), plots.kept_maps(rows, mapped, title), plots.bars(rows, title))
        figures = {self.path / name: figure for name, figure in zip(_PLOTS, drawn, strict=True)}
        for path, figure in figures.items():
            if figure is None:
                path.unlink(missing_ok=True)  # or an earlier run's would pass for this one's
                continue
            with replacing(path) as temporary:
                figure.savefig(temporary, format="png", dpi=100)
        return [path for path, figure in figures.items() if figure is not None]
