"""Which weights are held as codes: those that the files have so, and those that `quantize` narrows."""

from collections.abc import Collection, Mapping

from litcache.checkpoint.filling import AS_STORED, BITS, LOSSLESS, WeightSpec
from litcache.checkpoint.weights import StoredWeights
from litcache.gpt import GPT
from litcache.model.layers import Linear
from litcache.model.mlp import MixtureOfExperts

WIDTHS = (*BITS, LOSSLESS)  # the values of `quantize`


def quantized_specs(
    model: GPT,
    stored: StoredWeights | None,
    specs: Mapping[str, WeightSpec],
    quantize: str | None,
    exempt: Collection[str] = (),
) -> dict[str, WeightSpec]:
    """Gives `specs` with the form that each weight takes. What the files have as codes is never rounded again.

    The embedding and the head lose most by rounding, so they keep 8 bits. Routers, narrow gates, folded weights and
    the parameters named in `exempt` are always floats.
    """
    if not quantize and not (stored and stored.has_codes):
        return dict(specs)
    stacks = _stacks_of_block_matrices(model)
    embeddings = [model.transformer.wte]
    if model.transformer.layer_embeddings is not None:
        embeddings.append(model.transformer.layer_embeddings.table)
    ends = {id(module.weight) for module in (*embeddings, model.lm_head)}

    result = dict(specs)
    for name, weight in model.named_parameters():
        if name in exempt or not (id(weight) in stacks or id(weight) in ends):
            continue
        spec = specs.get(name, WeightSpec())._replace(stack=stacks.get(id(weight), 1))
        if stored is not None and weight.is_meta and any(rows.format for rows in stored.stored_rows(name)):
            result[name] = spec._replace(form=AS_STORED)
        elif quantize and weight.is_floating_point():
            keeps_8_bits = quantize in BITS and id(weight) in ends
            result[name] = spec._replace(form="int8" if keeps_8_bits else quantize)
    for embedding in embeddings:
        embedding.remember_type()
    return result


def _stacks_of_block_matrices(model: GPT) -> dict[int, int]:
    """Finds the blocks' weights that may be codes. Maps the id of each to the number of matrices that it holds."""
    routers = [module.gate for module in model.modules() if isinstance(module, MixtureOfExperts)]
    stacks = {}
    for module in model.transformer.h.modules():
        if isinstance(module, Linear) and not (module.is_narrow or module.is_folded) and module not in routers:
            stacks[id(module.weight)] = 1
        elif isinstance(module, MixtureOfExperts):
            stacks |= dict.fromkeys(map(id, module.stacks()), model.config.n_expert)
    return stacks
