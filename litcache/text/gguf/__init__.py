"""A GGUF file's vocabulary, to and from a tokenizer."""
