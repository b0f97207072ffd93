"""The network: `Config`, blocks, mixers and layers. It computes a `Step`, and owns no cache."""
