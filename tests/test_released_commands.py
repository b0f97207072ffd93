"""The commands, flags and routes of release 0.1.0, as its users' scripts call them. See test_released.py."""

import io
import json
import re
import runpy
import shlex
import subprocess
import sys
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from litcache import LLM

# Each flag, and its default if it has one.
MODEL = "model=HuggingFaceTB/SmolLM2-135M-Instruct config init=pretrained tokenizer_dir access_token"
MODEL += " precision quantize threads adapter accelerator=auto"
RUNNING = f"{MODEL} backend=auto draft draft_tokens kv_cache kv_budget kv_dtype"
CACHES = f"{RUNNING} max_seq_length batch_size=8 prefix_reuse=True checkpoint_bytes"
DECODING = f"""{CACHES} sys_prompt max_new_tokens=256 temperature top_k top_p min_p repetition_penalty stop seed
    ignore_eos=False template_kwargs json_schema"""
TRAINING = f"""{MODEL} data prompt_column response_column text_column val_data val_split_fraction=0.05 raw=False
    lr weight_decay=0.01 seed=1337 resume=False activation_checkpointing=False devices=1 num_nodes=1 strategy=ddp
    train.epochs train.max_steps train.global_batch_size=8 train.micro_batch_size train.max_seq_length
    train.lr_warmup_steps train.min_lr train.max_norm=1.0 train.save_interval train.log_interval=1 eval.interval=100"""
GENERATE = f"""{DECODING} prompt prompt_file prompts prompt_cache json=False num_samples=1 raw=False logprobs
    devices=auto generate_strategy num_nodes"""
FINETUNE = f"""{TRAINING} out_dir=out/finetune dry_run=False method lora_r=16 lora_alpha lora_dropout=0.0
    lora_query=True lora_key=True lora_value=True lora_projection=True lora_mlp=True lora_head=False lora_targets
    adapter_prompt_length=10 adapter_start_layer=2 eval.max_new_tokens=64"""
FLAGS = {
    "generate": GENERATE,
    "generate_tp": GENERATE,
    "generate_sequentially": GENERATE,
    "chat": DECODING,
    "finetune": FINETUNE,
    "finetune_lora": FINETUNE,
    "finetune_adapter": FINETUNE,
    "finetune_adapter_v2": FINETUNE,
    "finetune_full": FINETUNE,
    "train_draft": f"""{TRAINING} out_dir=out/draft max_prompts=1000 max_new_tokens=256 draft_layers=2 block_size=8
        draft_vocab_size=8192 anchors=16""",
    "export": "model config out_dir precision tokenizer_dir access_token adapter",
    "serve": f"{CACHES} host=127.0.0.1 port=8000 api_key max_body_bytes=4194304 max_queue=64",
    "bench": f"{RUNNING} text tokens passkeys=3 out_dir=out/bench overwrite=False",
}

MODEL_FLAGS = """model --config empty.yaml --init pretrained --tokenizer_dir model --access_token unused
    --precision 32-true --threads 1 --accelerator cpu"""
RUNNING_FLAGS = f"""{MODEL_FLAGS} --quantize int8 --backend torch --draft ngram --draft_tokens 2 --kv_cache h2o
    --kv_budget 64 --kv_dtype int8,int4"""
CACHE_FLAGS = f"{RUNNING_FLAGS} --max_seq_length 200 --batch_size 2 --prefix_reuse true --checkpoint_bytes 1000000"
DECODING_FLAGS = f"""{CACHE_FLAGS} --sys_prompt Brief --max_new_tokens 5 --temperature 0.9 --top_k 40 --top_p 0.95
    --min_p 0.01 --repetition_penalty 1.1 --stop xyz --stop zyx --seed 3 --ignore_eos
    --template_kwargs '{{"enable_thinking": false}}'"""
TRAINING_FLAGS = f"""{MODEL_FLAGS} --data rows.csv --prompt_column ask --response_column say --val_data held.csv
    --raw false --lr 0.01 --weight_decay 0 --seed 1 --resume false --activation_checkpointing true --devices 1
    --num_nodes 1 --strategy ddp --train.epochs 1 --train.max_steps 1 --train.global_batch_size 2
    --train.micro_batch_size 1 --train.max_seq_length 64 --train.lr_warmup_steps 0 --train.min_lr 0.001
    --train.max_norm 2 --train.save_interval 5 --train.log_interval 1 --eval.interval 5"""


@pytest.fixture
def litcache(folder, monkeypatch, capsys):
    """Runs a command line as `python -m litcache` does, beside the folder `model`, and returns what it prints."""
    monkeypatch.chdir(folder.parent)
    files = {
        "empty.yaml": "{}",
        "book.txt": "It was a dark night. " * 8,
        "questions.txt": "Who?\nWhy?\n",
        "rows.csv": "ask,say\na,bb\nc,dd\ne,ff\n",
        "held.csv": "ask,say\ng,hh\n",
    }
    for name, text in files.items():
        (folder.parent / name).write_text(text)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["litcache", *shlex.split(line)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
        with pytest.raises(SystemExit) as ending:
            runpy.run_module("litcache", run_name="__main__")
        printed = capsys.readouterr()
        assert not ending.value.code, printed.err
        return printed.out

    return run


@pytest.mark.parametrize("command", FLAGS)
def test_every_flag_has_its_released_default(litcache, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    defaults = {}
    for entry in litcache(f"{command} --help").split("\n  --")[1:]:
        defaults[entry.split()[0]] = re.search(r"default: (\S+)\)", entry)[1]
    released = {}
    for flag in FLAGS[command].split():
        name, _, default = flag.partition("=")
        released[name] = default or "null"
    assert {name: defaults.get(name) for name in released} == released


def test_generate(litcache):
    def replies(line):
        return [json.loads(reply) for reply in litcache(f"{line} --json").splitlines()]

    asking = f"generate {DECODING_FLAGS} --prompt_file questions.txt --prompt Well? --prompt_cache talk.cache"
    [first], [second] = replies(f"{asking} --logprobs 2"), replies(asking)
    assert first["token_ids"] == second["token_ids"] and len(first["logprobs"]) == 5
    assert first["cached_tokens"] == 0 < second["cached_tokens"]
    assert len(replies("generate --model model --prompts questions.txt --num_samples 2 --max_new_tokens 2")) == 4
    assert litcache("""generate model --prompt Hi --json_schema '{"const": 7}'""").strip() == "7"

    expected = LLM.load("model").complete("Hi", raw=True, max_new_tokens=4).token_ids
    for command in ("generate --generate_strategy sequential", "generate_sequentially", "generate_tp"):
        [reply] = replies(f"{command} model --prompt Hi --raw --max_new_tokens 4 --devices 1 --num_nodes 1")
        assert reply["token_ids"] == expected


def test_chat(litcache):
    command = [sys.executable, "-m", "litcache", "chat", *shlex.split(DECODING_FLAGS)]
    result = subprocess.run(command, input="Hi\n/save talk.cache\n", capture_output=True, text=True)
    assert result.returncode == 0 and "5 new tokens" in result.stderr, result.stderr
    assert "Saved 3 messages" in result.stderr


def test_finetune_and_export(litcache):
    lora = """--method lora --lora_r 2 --lora_alpha 4 --lora_dropout 0.1 --lora_query true --lora_key false
        --lora_value true --lora_projection false --lora_mlp true --lora_head true --eval.max_new_tokens 2"""
    litcache(f"finetune {TRAINING_FLAGS} {lora} --out_dir lora")
    exporting = "--out_dir merged --precision 32-true --tokenizer_dir model --access_token unused --config empty.yaml"
    litcache(f"export model --adapter lora {exporting}")
    asking = "--prompt a --max_new_tokens 3 --precision 32-true --json --logprobs 0"
    base, adapted, merged = (
        json.loads(litcache(f"generate {model} {asking}"))["logprobs"][0]["logprob"]
        for model in ("model", "model --adapter lora", "merged")
    )
    assert base != pytest.approx(adapted, abs=1e-3) and merged == pytest.approx(adapted, abs=1e-3)
    assert "dd" in litcache("finetune model --data rows.csv --text_column say --dry_run")


@pytest.mark.parametrize(
    "command",
    [
        "finetune_lora --lora_targets q_proj --lora_targets up_proj --quantize int8",
        "finetune_adapter --adapter_prompt_length 2 --adapter_start_layer 1",
        "finetune_adapter_v2",
        "finetune_full",
    ],
)
def test_each_name_of_finetune(litcache, command):
    short = "--train.max_steps 1 --val_split_fraction 0 --eval.max_new_tokens 0"
    litcache(f"{command} model --data rows.csv --prompt_column ask --response_column say {short}")
    assert len(LLM.load("out/finetune").complete("a", max_new_tokens=2, ignore_eos=True).token_ids) == 2


def test_train_draft(litcache):
    own = "--max_prompts 3 --max_new_tokens 6 --draft_layers 1 --block_size 3 --draft_vocab_size 0 --anchors 2"
    litcache(f"train_draft {TRAINING_FLAGS} {own} --out_dir draft")
    drafted, plain = (LLM.load("model", draft=draft).generate("a", max_new_tokens=6) for draft in ("draft", None))
    assert drafted == plain


def test_bench(litcache, tmp_path):
    own = "--text book.txt --tokens 20 --kv_cache exact --passkeys 0 --out_dir measured --overwrite"
    litcache(f"bench {RUNNING_FLAGS} {own}")
    rows = json.loads((tmp_path / "measured/bench.json").read_text())["rows"]
    assert [(row["kv_cache"], row["kv_budget"]) for row in rows] == [("h2o", 64), (None, None)]
    measures = "cache_bytes prefill_tokens_per_second decode_tokens_per_second perplexity kl_divergence"
    assert all(rows[0][name] > 0 for name in measures.split()) and rows[0]["passkey_accuracy"] is None


@pytest.fixture
def ask(litcache):
    """Sends a request to a server of its own, on loopback, and returns the status and the body."""
    own = "--host 127.0.0.1 --port 0 --api_key secret --max_body_bytes 2000 --max_queue 1"
    command = [sys.executable, "-m", "litcache", "serve", *shlex.split(f"{CACHE_FLAGS} {own}")]

    def send(route, body=None, key="secret"):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
        try:
            with build_opener(ProxyHandler({})).open(Request(url + route, data, headers), timeout=60) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
            yield send
        finally:
            server.kill()


def test_serve(ask):
    def answer(route, body=None, key="secret"):
        status, text = ask(route, body, key)
        assert status == 200, text
        return json.loads(text)

    assert answer("/health", key="").items() >= {"status": "ok", "requests": 0, "running": 0}.items()
    assert [model["id"] for model in answer("/v1/models")["data"]] == [answer("/v1/models/model")["id"]] == ["model"]

    both = {"model": "any", "n": 2, "stop": ["xyz"], "seed": 1, "temperature": 0.9, "top_p": 0.9, "user": "me"}
    both |= {"presence_penalty": 0.1, "frequency_penalty": 0.1, "logit_bias": {"5": -100}}
    both |= {"top_k": 40, "min_p": 0.01, "repetition_penalty": 1.1, "ignore_eos": True}
    reply = answer("/v1/completions", both | {"prompt": ["Hi", "Ho"], "max_tokens": 3, "logprobs": 1})
    assert [len(choice["logprobs"]["tokens"]) for choice in reply["choices"]] == [3] * 4
    assert answer("/v1/completions", {"prompt": [5, 6], "max_tokens": 1})["usage"]["prompt_tokens"] == 2

    route, hello = "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}
    chat = both | hello | {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    chat |= {"tool_choice": "none", "parallel_tool_calls": True, "chat_template_kwargs": {"enable_thinking": False}}
    choice = answer(route, chat)["choices"][0]
    assert (choice["message"]["role"], choice["finish_reason"]) == ("assistant", "length")
    assert len(choice["logprobs"]["content"][0]["top_logprobs"]) == 2

    *events, last = ask(route, chat | {"stream": True, "stream_options": {"include_usage": True}})[1].split("data: ")
    usage = json.loads(events[-1])["usage"]
    assert (last, usage["completion_tokens"]) == ("[DONE]\n\n", 6)
    assert usage["prompt_tokens_details"]["cached_tokens"] > 0

    schema = {"type": "json_schema", "json_schema": {"name": "seven", "schema": {"const": 7}}}
    assert answer(route, hello | {"response_format": schema})["choices"][0]["message"]["content"].strip() == "7"
    refused = [ask(route, hello, key="wrong"), ask(route, {"messages": 3}), ask(route, hello | {"user": "x" * 2000})]
    assert [status for status, _ in refused] == [401, 400, 413]
    assert all(json.loads(body)["error"]["message"] for _, body in refused)
