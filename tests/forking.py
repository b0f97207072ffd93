"""A program that forks around models with two threads, and prints as JSON what each process replied."""

import json
import multiprocessing
import threading
from functools import partial

import tiny

from litcache import LLM, LitCacheError

PROMPT = tiny.tokens(200)


def reply(llm):
    return llm.complete(PROMPT, max_new_tokens=4).token_ids


def in_a_child(function):
    def run():
        try:
            sender.send(function())
        except LitCacheError as error:
            sender.send(str(error))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=run)
    child.start()
    result = receiver.recv() if receiver.poll(20) else "no answer"
    child.kill()
    child.join()
    return result


def in_a_child_during_a_step(llm, function):
    """Forks while another thread is inside a step of this model."""
    inside = threading.Event()
    forked = threading.Event()

    def pause(tokens, logits):
        inside.set()
        forked.wait()
        return logits

    other = threading.Thread(target=partial(llm.complete, PROMPT, max_new_tokens=1, logits_processor=pause))
    other.start()
    inside.wait()
    try:
        return in_a_child(function)
    finally:
        forked.set()
        other.join()


def load(backend):
    config = tiny.config("hybrid", n_embd=128, intermediate_size=512)  # large enough for PyTorch to use its threads
    llm = LLM.load(config, "random", precision="32-true", backend=backend, threads=2, prefix_reuse=False)
    tiny.randomize(llm.model)
    return llm


def results(backend):
    llm = load(backend)
    ask = partial(reply, llm)
    return {
        "child of an unused model": in_a_child(ask),
        "parent": ask(),
        "child of a used model": in_a_child(ask),
        "child of a busy model": in_a_child_during_a_step(llm, ask),
        "child that loads it again": in_a_child_during_a_step(llm, lambda: reply(load(backend))),
        "parent afterwards": ask(),
    }


if __name__ == "__main__":
    print(json.dumps({backend: results(backend) for backend in tiny.BACKENDS}))
