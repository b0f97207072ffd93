"""Real weights against transformers."""

import oracles
import pytest
import tiny
import torch
import transformers

from litcache import LLM

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

pytestmark = pytest.mark.hub


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2", "EleutherAI/pythia-160m"])
def test_logits_and_greedy_text(name):
    oracle, tokenizer = oracles.load(name), transformers.AutoTokenizer.from_pretrained(name)
    prompt = "What do llamas eat?" if name == SMOL else "The history of the printing press begins"
    messages = [{"role": "user", "content": prompt}]
    ids = (tokenizer.apply_chat_template(messages, add_generation_prompt=True) if name == SMOL else tokenizer(prompt))[
        "input_ids"
    ]
    reply = oracle.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0, len(ids) :].tolist()
    expected = oracles.logits(oracle, ids + reply)
    for backend in tiny.BACKENDS:
        llm = LLM.load(name, distribute=None, precision="32-true", backend=backend)
        assert llm.generate(prompt, max_new_tokens=24) == tokenizer.decode(reply, skip_special_tokens=True)
        steps = [llm.model.step({0: part})[0] for part in (ids, reply[:1], reply[1:])]
        tiny.assert_close(torch.cat(steps), expected)
    default = LLM.load(name, distribute=None).complete(prompt, max_new_tokens=24)
    assert (default.token_ids, default.backend) == (reply, "native")
