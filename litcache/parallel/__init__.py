"""One model over several devices. Every process runs the same program, and holds a share of weights and caches."""
