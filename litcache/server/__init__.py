"""OpenAI's and Anthropic's HTTP interfaces, over the one decode loop.

Here a "call" is one HTTP request, since a `Request` is the decode loop's word for one reply.

Each API has a file, or a package, with the `Body` that it is sent and the `ReplyWriter` of its answer:
completions.py, chat_completions.py, responses/ and messages/. What lies between the two is the same for all, and
handler.py shows it: a `ServedModel` makes a job, and the `Worker` runs it. app.py has the routes.
"""
