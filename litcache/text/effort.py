"""`reasoning_effort` as the variables that chat templates read."""

import re
import warnings
from collections.abc import Mapping
from typing import Any, Literal, get_args

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS = get_args(Effort)

_NEAREST_USUAL = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_SETTINGS = re.compile(r"\b(reasoning_effort|enable_thinking)\b|\b(if|elif|not)\s+thinking\b")


def with_effort(variables: Mapping[str, Any] | None, effort: str | None, template: str) -> Mapping[str, Any] | None:
    """Adds the variables for an effort to a template's, unless they are given already.

    A level that the template does not name is rounded to the nearest of low, medium and high.
    """
    if effort is None:
        return variables
    is_met_anyway = effort == "none" and "think" not in template.lower()
    if template and not is_met_anyway and not _SETTINGS.search(template):
        warnings.warn("This model's chat template has no setting for reasoning_effort, which is ignored.", stacklevel=2)
    is_named = f"'{effort}'" in template or f'"{effort}"' in template
    level = effort if is_named else _NEAREST_USUAL.get(effort, effort)
    given = variables or {}
    thinks = given.get("enable_thinking", given.get("thinking", effort != "none"))
    return {"reasoning_effort": level, "enable_thinking": thinks, "thinking": thinks, **given}
