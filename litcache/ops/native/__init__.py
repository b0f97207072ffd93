"""The operators on a CPU. They call the kernels of `csrc/`."""

from litcache.ops.native.attention import NativeAttentionOperators
from litcache.ops.native.base import FLOAT_TYPES
from litcache.ops.native.products import NativeProductOperators
from litcache.ops.native.recurrent import NativeRecurrentOperators
from litcache.ops.native.rowwise import NativeRowOperators
from litcache.ops.reference import SlotKind

__all__ = ["FLOAT_TYPES", "NativeOperators"]


class NativeOperators(NativeRowOperators, NativeProductOperators, NativeAttentionOperators, NativeRecurrentOperators):
    """Replaces the reference operators with the C++ kernels. `Operators` says what each computes."""

    def has_kernels_for(self, kind: SlotKind) -> bool:
        return kind != "sharded_attention"
