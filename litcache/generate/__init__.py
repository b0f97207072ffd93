"""The one decode loop."""
