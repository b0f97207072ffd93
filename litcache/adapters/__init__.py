"""LoRA, adapter and adapter v2: small modules that hang on a model's own layers."""
