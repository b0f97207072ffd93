"""Judging a GPU kernel by its error against the reference, before its first use."""

from collections.abc import Callable

from litcache.errors import first_line, is_out_of_memory


def problem_with_kernel(measure_error: Callable[[], float], tolerance: float) -> str | None:
    """Says what is wrong if the measurement raises or its relative error is too large, and otherwise gives None."""
    try:
        error = measure_error()
    except Exception as failure:  # a compiler or a driver can raise anything
        if is_out_of_memory(failure):
            raise
        return first_line(failure)
    return None if error <= tolerance else f"it is off by {error:.1%}"
