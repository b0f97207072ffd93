"""Drafting with a model's own head for multi-token prediction (MTP), as Qwen3-Next and Qwen3.5 have."""
