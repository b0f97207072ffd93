"""Between text and token ids.

The tokenizer
    assets.py            What a checkpoint brings for text: its tokenizer, stop tokens and sampling defaults.
    tokenizer.py         `Tokenizer`. It reads its settings with tokenizer_config.py, or from GGUF with gguf/.
    windows.py           Tokenises a very long text a window at a time.
    escaping.py          Keeps a special token that a message quotes as text.

From messages to a prompt
    messages.py          Reads messages in any usual form, and gives them in one.
    template.py          Runs a chat template in a sandbox. effort.py gives it the variables for `reasoning_effort`.
    prompts.py           Renders and tokenises a prompt. truncation.py makes a long conversation fit.

From tokens to a reply
    detokenizer.py       Turns tokens into text as they come, and finds stop strings.
    reply_stream.py      Feeds that text to the parser in calls/, which gives the parts of parts.py.

For training
    loss_mask.py         Finds which tokens of a conversation are the assistant's, with the help of tracing.py.
"""
