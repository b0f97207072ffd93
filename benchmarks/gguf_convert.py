"""Runs llama.cpp's converter on folders without a tokenizer. It is a process of its own, for llama.cpp's own `gguf`.

python benchmarks/gguf_convert.py LLAMA_CPP FOLDER...

Each folder gets F32.gguf, and fused.gguf, in which all that the converter can join is joined.
"""

import json
import logging
import sys
import traceback
from pathlib import Path


def main(llama_cpp: str, *folders: str) -> None:
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import gguf
    from conversion import ModelBase, ModelType, get_model_architecture, get_model_class

    logging.disable(logging.WARNING)
    for folder in map(Path, folders):
        try:
            settings = ModelBase.load_hparams(folder, is_mistral_format=False)
            converter = get_model_class(get_model_architecture(settings, ModelType.TEXT))
            joins_experts = gguf.MODEL_TENSOR.FFN_GATE_UP_EXP in gguf.MODEL_TENSORS[converter.model_arch]
            for name, fuses in (("F32", False), ("fused", True)):
                options = {"eager": True, "fuse_qkv": fuses, "fuse_gate_up_exps": fuses and joins_experts}
                if settings["model_type"] in ("gpt_neox", "nemotron_h"):  # which transformers' reading would rewrite
                    options["hparams"] = json.loads((folder / "config.json").read_text())
                model = converter(folder, gguf.LlamaFileType.ALL_F32, folder / f"{name}.gguf", **options)
                model = getattr(model, "impl", model)
                model.set_vocab = model._set_vocab_none
                model.write()
        except Exception:
            print(f"llama.cpp's converter fails on {folder}:", traceback.format_exc(limit=-2))


if __name__ == "__main__":
    main(*sys.argv[1:])
