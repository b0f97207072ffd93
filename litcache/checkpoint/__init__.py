"""From files to a `Config` and weights, and back."""
