"""OpenAI's and Anthropic's HTTP interfaces, over the one decode loop.

Each API has a file, or a package, with the `Body` that it is sent and the `ReplyWriter` of its answer. What lies
between the two is the same for all: a `ServedModel` makes a job, and the `Worker` runs it.
"""
