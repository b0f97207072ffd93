"""Which weights `quantize` turns into codes, and of how many bits."""

from collections.abc import Mapping

from litcache.checkpoint.filling import WeightSpec
from litcache.gpt import GPT
from litcache.model.layers import Linear, MixtureOfExperts

BITS = {"int8": 8, "int4": 4}


def quantized_specs(model: GPT, specs: Mapping[str, WeightSpec], quantize: str) -> dict[str, WeightSpec]:
    """The embedding and the head lose most by rounding, so they keep 8 bits. Routers and narrow gates stay floats."""
    routers = [module.gate for module in model.modules() if isinstance(module, MixtureOfExperts)]
    coded: dict[int, tuple[int, int]] = {}
    for module in model.transformer.h.modules():
        if isinstance(module, Linear) and not module.is_narrow and module not in routers:
            coded[id(module.weight)] = BITS[quantize], 1
        elif isinstance(module, MixtureOfExperts):
            coded |= {id(x): (BITS[quantize], model.config.n_expert) for x in module.parameters(recurse=False)}
    coded |= {id(end.weight): (8, 1) for end in (model.transformer.wte, model.lm_head)}
    model.transformer.wte.remember_type()
    result = dict(specs)
    for name, weight in model.named_parameters():
        if id(weight) in coded:
            bits, stack = coded[id(weight)]
            result[name] = specs.get(name, WeightSpec())._replace(bits=bits, stack=stack)
    return result
