"""What version 2 of the saved cache adds: the compressed beginning of a sequence."""

from collections.abc import Mapping

import torch
from torch import Tensor

from litcache.caches.drivers import Driver
from litcache.caches.segment import STORED_NAMES, Segment, position_dtype


def segment_tensors(segment: Segment) -> dict[str, Tensor]:
    """A compressed segment's tensors, as [entries, width] with the heads one after another, and their counts."""
    held = segment.held()
    tensors = {name: segment.read(name)[held].cpu() for name in segment.tensors}
    return tensors | {"counts": torch.tensor(segment.counts, dtype=torch.int64)}


def read_segment(tensors: Mapping[str, Tensor], driver: Driver, length: int) -> Segment:
    """The inverse of `segment_tensors`. The kernels trust a segment, so anything amiss raises a `ValueError`."""
    counts = tensors["counts"]
    if counts.dtype != torch.int64 or counts.shape != (driver.layer.key_heads,) or counts.min() < 0:
        raise ValueError("its counts of entries are not this model's")
    total = sum(counts.tolist())
    expected = {name: (x.tensor.size(2), x.tensor.dtype) for name, x in driver.marks.items() if name in STORED_NAMES}
    expected["positions"] = (1, position_dtype(length))
    if "biases" in tensors:
        expected["biases"] = (1, torch.float16)
    for name, (width, dtype) in expected.items():
        if tensors[name].shape != (total, width) or tensors[name].dtype != dtype:
            raise ValueError(f"its compressed {name} have the wrong shape or type")
    entries = {name: tensors[name].to(driver.layer.device) for name in expected}
    return Segment.from_entries(entries, counts.tolist(), length)
