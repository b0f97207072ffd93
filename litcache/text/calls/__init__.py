"""Tool calls and thinking.

What is on offer
    tools.py             Checks the tools of a request. schemas.py reads the types of their arguments.

How a model writes calls
    formats.py           The table of formats. response_template.py makes one from what a tokenizer declares.
    probes.py            Finds out what a chat template can show, by rendering samples.
    detection.py         Finds a model's format: the one that parses the sample call which its template renders.

Into a prompt
    fitting.py           Rewrites what a template cannot show, with flattening.py for schemas and writing.py for calls.

Out of a reply
    parser.py            Sorts a streamed reply into thinking, content and calls.
    reading.py           Reads one call, and literals.py each value in it.
    cursor.py            Reads text that is still arriving, in which marks.py stands in for the tags that are tokens.
"""
