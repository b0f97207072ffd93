"""What every mixer declares, so that nothing else needs to know its insides."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Literal, NamedTuple

from torch import Tensor

from litcache.caches.base import KVCache, LayerSpec
from litcache.model.config import Config
from litcache.model.layers import Linear
from litcache.model.sharding import Shardable
from litcache.model.step import Step
from litcache.ops.packed import Weight


class LoRARole(NamedTuple):
    """Which of the lora_query, lora_key, lora_value and lora_projection options trains these rows of a `Linear`."""

    name: Literal["query", "key", "value", "projection"]
    rows: range


class Mixer(Shardable):
    """The part of a block that mixes tokens. A subclass sets `caches`, and writes `forward` and `shards`.

    Attributes:
        caches: Its cache slots: none, one, or several with different `part` numbers.
        kv_cache: The strategy for those slots.
        rope: Which of the model's rotary embeddings it is given as `step.rotation`, if any.
    """

    always_pre_norm: ClassVar[bool] = False  # whether its block ignores `Config.norm_placement`

    def __init__(self, config: Config, block_idx: int, kv_cache: KVCache | None = None) -> None:
        super().__init__()
        self.caches: Sequence[LayerSpec] = []
        self.kv_cache = kv_cache
        self.rope: Literal["global", "local"] | None = None

    @abstractmethod
    def forward(self, x: Tensor, step: Step) -> Tensor:
        """Takes and gives [rows, tokens, width]. It calls `step.mix` once for each of its cache slots."""

    def output_weight(self, layer: LayerSpec) -> Weight | None:
        """The matrix that projects this attention slot's output, for methods that weigh a value by its effect."""
        return None

    def attention_sinks(self, layer: LayerSpec) -> Tensor | None:
        """The parameter that holds this attention slot's sink for each query head, if it has them."""
        return None

    def value_weight(self, layer: LayerSpec) -> Tensor | None:
        """If the slot holds a latent, the matrices that turn it into each head's value, before `output_weight`."""
        return None

    def query_key_projection(self, layer: LayerSpec) -> Linear | None:
        """The layer whose rows give this slot's queries and then its keys, if nothing but RoPE follows it.

        With it, quantised keys get a basis that suits the weights.
        """
        return None

    def lora_roles(self) -> dict[str, list[LoRARole]]:
        """The roles of the rows of each `Linear`, by its name in the mixer. By default all are projections."""
        return {
            name: [LoRARole("projection", range(module.out_features))]
            for name, module in self.named_modules()
            if isinstance(module, Linear)
        }
