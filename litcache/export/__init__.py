"""Writing a model as a GGUF file, with codes that are the nearest or are chosen by calibration."""
