"""The one training loop, and the data that it reads."""
