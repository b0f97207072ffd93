"""GDN2 checkpoints in NVlabs' layout. They come with no config, so it is read from the shapes of the weights."""

import re
from typing import Any

from litcache.checkpoint.litgpt import CONFIG_FILE
from litcache.checkpoint.sources import TensorSource
from litcache.errors import LitCacheError, check_choice, check_integer
from litcache.files import read_yaml_mapping
from litcache.model.config import Config

# What shapes cannot tell, as in the published models. A model_config.yaml beside the weights overrides it.
_PUBLISHED = {
    "n_head": None,  # as many as have the GDN2 heads' size
    "block_size": 4096,
    "local_window": 2048,
    "rotary_percentage": 1.0,
    "rope_base": 10000.0,
    "condense_ratio": 1,
    "nope": False,
    "norm_eps": 1e-5,
    "parallel_residual": False,
    "allow_neg_eigval": False,
    "output_gate": "silu",
}
# Settings that strict loading of the weights verifies, or that only training reads.
_IMPLIED = {
    *("name", "org", "vocab_size", "padding_multiple", "padded_vocab_size", "n_layer", "n_embd", "n_query_groups"),
    *("gdn2_per_layer", "intermediate_size", "bias", "mlp", "mamba_init", "_norm_class", "_mlp_class"),
}


def canonical_name(name: str) -> str:
    """A tensor's name without the prefixes that torch.compile and Fabric leave."""
    return re.sub(r"^((_orig_mod|_forward_module|module)\.)+", "", name)


def is_checkpoint(source: TensorSource) -> bool:
    return any(".mlp.swiglu." in name for name in source.shapes)


def read_config(source: TensorSource) -> Config:
    """Works out the config from the weights' shapes, and from a model_config.yaml beside them if there is one."""
    path = source.path.with_name(CONFIG_FILE)
    given = read_yaml_mapping(path) if path.exists() else {}
    for key in given.keys() - _PUBLISHED.keys() - _IMPLIED:
        if given[key]:
            raise LitCacheError(f"{path}: {key}={str(given[key])[:60]} is not supported.")
    shapes = {canonical_name(name): shape for name, shape in source.shapes.items()}
    try:
        return _infer(shapes, _PUBLISHED | given)
    except (KeyError, IndexError, ValueError, TypeError, ZeroDivisionError) as error:
        raise LitCacheError(f"{source.path} is not a whole GDN2 checkpoint in NVlabs' layout (see {error}).") from error
    except LitCacheError as error:
        raise LitCacheError(f"{source.path}: {error} Settings that the weights do not show go in {path}.") from error


def _infer(shapes: dict[str, tuple[int, ...]], settings: dict[str, Any]) -> Config:
    vocab_size, width = shapes["transformer.wte.weight"]
    first_norms = [name for name in shapes if name.endswith(".norm_1.weight")]
    blocks = [f"transformer.h.{index}." for index in range(len(first_norms))]
    recurrent = [block for block in blocks if block + "attn.A_log" in shapes]
    attending = [block for block in blocks if block not in recurrent]

    def rows(name: str) -> int:
        """How many rows this tensor of the first GDN2 block has."""
        return shapes[(recurrent or blocks)[0] + name][0]

    heads = rows("attn.A_log")
    value_size = rows("attn.o_norm.weight")
    key_size = rows("attn.q_proj.weight") // heads
    n_head = settings["n_head"] or max(1, width // key_size)
    check_integer("n_head", n_head)
    check_choice("nope", settings["nope"], (True, False, None))

    window = rope_base = rope_scaling = None
    key_and_value_rows = 0
    if attending:
        key_and_value_rows = shapes[attending[0] + "attn.attn.weight"][0] - width
        if (settings["local_window"] or 0) > 0:
            window = settings["local_window"]
        if not settings["nope"]:
            rope_base = settings["rope_base"]
    if settings["condense_ratio"] != 1:
        rope_scaling = {"rope_type": "linear", "factor": settings["condense_ratio"]}
    attention = "sliding_attention" if window else "attention"
    return Config(
        vocab_size=vocab_size,
        n_embd=width,
        n_layer=len(blocks),
        layer_types=["gdn2" if block in recurrent else attention for block in blocks],
        intermediate_size=rows("mlp.swiglu.w1.weight"),
        n_head=n_head,
        n_query_groups=key_and_value_rows // (2 * width // n_head),
        sliding_window_size=window,
        rope_base=rope_base,
        rope_scaling=rope_scaling,
        delta_key_heads=heads,
        delta_key_size=key_size,
        delta_value_heads=rows("attn.v_proj.weight") // value_size,
        delta_value_size=value_size,
        delta_conv_size=shapes[recurrent[0] + "attn.q_conv1d.weight"][-1],
        delta_negative_eigenvalues=settings["allow_neg_eigval"],
        delta_output_gate=settings["output_gate"],
        delta_norm_eps=1e-5,
        **{name: settings[name] for name in ("block_size", "rotary_percentage", "norm_eps", "parallel_residual")},
    )
