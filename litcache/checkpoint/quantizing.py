"""Which weights `quantize` turns into codes, and of how many bits."""

from collections.abc import Collection, Mapping

from litcache.checkpoint.filling import WeightSpec
from litcache.gpt import GPT
from litcache.model.layers import Linear
from litcache.model.mlp import MixtureOfExperts

BITS = {"int8": 8, "int4": 4}


def quantized_specs(
    model: GPT, specs: Mapping[str, WeightSpec], quantize: str, exempt: Collection[str] = ()
) -> dict[str, WeightSpec]:
    """Adds to `specs` the bits of each weight that is to be rounded.

    The embedding and the head lose most by rounding, so they keep 8 bits. Routers, narrow gates, folded weights and
    the parameters named in `exempt` stay floats.
    """
    routers = [module.gate for module in model.modules() if isinstance(module, MixtureOfExperts)]
    coded: dict[int, WeightSpec] = {}  # by the id of the weight
    for module in model.transformer.h.modules():
        if isinstance(module, Linear) and not (module.is_narrow or module.is_folded) and module not in routers:
            coded[id(module.weight)] = WeightSpec(bits=BITS[quantize])
        elif isinstance(module, MixtureOfExperts):
            for experts in module.stacks():
                coded[id(experts)] = WeightSpec(bits=BITS[quantize], stack=model.config.n_expert)
    for end in (model.transformer.wte, model.lm_head):
        coded[id(end.weight)] = WeightSpec(bits=8)
    model.transformer.wte.remember_type()
    if model.transformer.layer_embeddings is not None:
        coded[id(model.transformer.layer_embeddings.table.weight)] = WeightSpec(bits=8)
        model.transformer.layer_embeddings.table.remember_type()

    result = dict(specs)
    for name, weight in model.named_parameters():
        if id(weight) in coded and name not in exempt:
            share = specs.get(name, WeightSpec())
            result[name] = coded[id(weight)]._replace(rows=share.rows, columns=share.columns)
    return result
