"""Reading the head from the files that its model came from."""

import torch

from litcache.checkpoint import layouts
from litcache.checkpoint.filling import WeightSpec, fill
from litcache.checkpoint.quantizing import quantized_specs
from litcache.checkpoint.table import WeightTable
from litcache.checkpoint.weights import EMBEDDING, HEAD, StoredWeights, weight_table
from litcache.drafters.mtp.head import MtpHead, head_config
from litcache.errors import LitCacheError
from litcache.loading import LoadedModel
from litcache.model.config import Config

_BLOCK = "mtp.layers.0."
_AROUND_THE_BLOCK = {
    "pre_fc_norm_embedding": "fusion.embedding_norm",
    "pre_fc_norm_hidden": "fusion.hidden_norm",
    "fc": "fusion.fc",
    "norm": "ln_f",
}


@torch.inference_mode(False)
def read_mtp_head(target: LoadedModel, quantize: str | None) -> MtpHead:
    """The target's head, at the width of the target's weights. It runs once it has been attached."""
    mtp = target.mtp
    if mtp is None:
        raise LitCacheError(
            "draft='mtp' needs a Qwen3-Next or Qwen3.5 checkpoint with the tensors mtp.*, and this model is not one. "
            "Saving with transformers drops them. Use the original checkpoint, or another draft, such as 'ngram'."
        )
    config = head_config(target.model.config, has_experts=_BLOCK + "mlp.gate.weight" in mtp.names)
    with torch.device("meta"):
        head = MtpHead(config).eval()
    found = {key: mtp.source.shapes[name] for key, name in mtp.names.items()}
    try:
        stored = StoredWeights(weight_table(head, config, _layout, found), mtp.source, mtp.names)
    except LitCacheError as error:
        raise LitCacheError(
            f"draft='mtp' needs a whole head of one block, with no embedding of its own. {error}"
        ) from error
    stored.set_types(head, target.model.weights_dtype)

    borrowed = (EMBEDDING, HEAD)
    specs = {name: WeightSpec() for name, _ in head.named_parameters() if name not in borrowed}
    if quantize:
        specs = quantized_specs(head, specs, quantize, exempt=borrowed)
    fill(head, stored, specs)
    stored.close()
    return head


def _layout(table: WeightTable, config: Config) -> None:
    block = "transformer.h.0."
    table.modules("mtp.", "transformer.", _AROUND_THE_BLOCK)
    table.modules(_BLOCK, block, layouts.NORMS_BEFORE)
    layouts.llama_attention(table, config, _BLOCK, block)
    layouts.llama_mlp(table, config, _BLOCK, block)
