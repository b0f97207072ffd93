"""DFlash: a few layers that read the target's hidden states, and fill in a whole block of masked tokens at once."""
