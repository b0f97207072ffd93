"""Copies a GGUF file with another one's vocabulary, so that a twin starts as slowly as the real model would.

python benchmarks/gguf_graft.py TWIN.gguf llama.cpp/models/ggml-vocab-gemma-4.gguf OUT.gguf

Tokens beyond the model's embedding are left out.
"""

import sys

import gguf


def main(model_path: str, vocabulary_path: str, out: str) -> None:
    model, vocabulary = gguf.GGUFReader(model_path), gguf.GGUFReader(vocabulary_path)
    writer = gguf.GGUFWriter(out, model.fields["general.architecture"].contents())
    rows = next(tensor.shape[1] for tensor in model.tensors if tensor.name == "token_embd.weight")
    own = [field for key, field in model.fields.items() if not key.startswith(("GGUF.", "tokenizer.ggml."))]
    for field in own + [field for key, field in vocabulary.fields.items() if key.startswith("tokenizer.ggml.")]:
        if field.name != "general.architecture":
            value = field.contents()
            is_by_token = field.name.endswith((".tokens", ".token_type", ".scores"))
            writer.add_key_value(field.name, value[:rows] if is_by_token else value, *field.types)
    for tensor in model.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
