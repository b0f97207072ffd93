"""OpenAI's HTTP interface, over the one decode loop."""
