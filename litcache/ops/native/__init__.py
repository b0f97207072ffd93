"""The operators on a CPU. They call the kernels of `csrc/`."""

from litcache.ops.native.attention import AttentionOperators
from litcache.ops.native.base import FLOAT_TYPES
from litcache.ops.native.products import ProductOperators
from litcache.ops.native.recurrent import RecurrentOperators
from litcache.ops.native.rowwise import RowOperators
from litcache.ops.reference import SlotKind

__all__ = ["FLOAT_TYPES", "NativeOperators"]


class NativeOperators(RowOperators, ProductOperators, AttentionOperators, RecurrentOperators):
    """Replaces the reference operators with the C++ kernels. `Operators` says what each computes."""

    def has_kernels_for(self, kind: SlotKind) -> bool:
        return kind != "sharded_attention"
