"""Compressing a sequence that has been read: the contract, and the built-in methods."""
