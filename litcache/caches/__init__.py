"""Cache strategies, and the pool of sequences that they fill. `litcache.kvcache` has the public names."""
