"""The constant factors that some families put around their layers: what `Config.multipliers` may hold."""

from collections.abc import Mapping

from litcache.errors import LitCacheError, check_choice, check_number

MULTIPLIERS = (
    "embedding",
    "residual",  # of all that a block adds to the residual stream
    "logits",
    *("attention_in", "attention_out"),  # of attention that runs beside Mamba-2
    *("mamba_in", "mamba_out"),
    *("mamba_gate", "mamba_x", "mamba_b", "mamba_c", "mamba_dt"),  # of the parts of its input projection
    *("mlp_gate", "mlp_out"),  # of a gated MLP: before its activation, and of its result
)


def checked_multipliers(given: object) -> dict[str, float] | None:
    """Checks the multipliers, and keeps those that are not 1, or None, so that equal models have equal configs."""
    if given is None:
        return None
    if not isinstance(given, Mapping):
        raise LitCacheError(f"multipliers must be a mapping such as {{'embedding': 12}}, not {given!r}.")
    for name, value in given.items():
        check_choice("Each key of multipliers", name, MULTIPLIERS)
        check_number(f"The multiplier {name}", value)
    return {name: float(value) for name, value in given.items() if value != 1} or None
