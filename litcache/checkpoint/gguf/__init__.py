"""Models in GGUF, llama.cpp's format. Their tokenizers are in `text/gguf/`."""
