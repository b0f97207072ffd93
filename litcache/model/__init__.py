"""The model: `Config`, `GPT` and its layers."""
