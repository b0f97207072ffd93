"""All that a row of training data holds is trained on, or is counted and named."""

import csv
import io
import itertools
import json
import math
import random
import sys
import tracemalloc
import warnings
from datetime import date
from decimal import Decimal

import pyarrow
import pyarrow.parquet
import pytest
import tiny
import training_templates as templates
from transformers import AutoTokenizer

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.finetune.dataset import encode_rows
from litcache.finetune.options import DataArgs, MethodArgs
from litcache.finetune.plan import read_options
from litcache.finetune.reading import read_rows
from litcache.text import tokenizer as tokenizer_module
from litcache.text.assets import TextAssets

BOS, END = "<s>", "<|im_end|>"
QUESTION = {"role": "user", "content": "Weather?"}
GREETING = "Привет"
PAIR = {"prompt": "Hi", "completion": "Hello"}


def reply(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def call(arguments, name="weather"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def assets_with(folder, template, *arguments, **settings):
    return TextAssets.read(None, templates.write_tokenizer(folder, template, *arguments, **settings), None)


def dataset_of(assets, data, **keywords):
    options, _ = read_options(keywords | {"val_split_fraction": 0}, MethodArgs)
    return encode_rows(read_rows(data, options.data), assets, tiny.config("dense", block_size=4096), options, False)


def preview(assets, data, **keywords):
    """The examples as a dry run shows them, and all that is said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        examples = list(dataset_of(assets, data, **keywords).preview())
    return examples, " ".join(str(warning.message) for warning in caught)


def random_row(generator):
    """A row, and for each unique word in it: what a warning would call it, and whether it is to be learned."""
    words, numbers = {}, itertools.count(100)

    def word(kind, learned=False):
        words[made := f"w{next(numbers)}x"] = (kind, learned)
        return made

    def text(kind, learned=False):
        middle = generator.choice([" ", " ", " ", '"\n', " é\\ ", END, " <|im_start|>", BOS])
        return word(kind, learned) + middle + word(kind, learned) + generator.choice(["", "", "\n"])

    def assistant(calls):
        weight = generator.choice([1, 1, 1, 0])
        message = reply(weight=weight)
        if not calls or generator.random() < 0.5:
            message["content"] = text("a reply's text", weight) + generator.choice(["", "", END])
        where = generator.choice([None, None, "inline", "reasoning_content", "reasoning", "thinking"])
        if where == "inline":
            message["content"] = f"<think>{text('reasoning', weight)}</think>{message['content']}"
        elif where:
            message[where] = text("reasoning", weight)
        for _ in range(calls):
            arguments = {word("a tool call", weight): text("a tool call", weight), "n": [1.5, True]}
            arguments = generator.choice([arguments, json.dumps(arguments)])
            message.setdefault("tool_calls", []).append(call(arguments, word("a tool call", weight)))
        return message

    row = {"messages": [{"role": "system", "content": text("a system message")}] if generator.random() < 0.3 else []}
    for _ in range(generator.randint(1, 3)):
        row["messages"].append({"role": "user", "content": text("a user's message")})
        calls = generator.choice([0, 0, 1, 2])
        if calls:
            row["messages"].append(assistant(calls))
            row["messages"] += [{"role": "tool", "content": text("a tool's result")} for _ in range(calls)]
        row["messages"].append(assistant(0))
    if generator.random() < 0.4:
        row["tools"] = [{"name": word("a tool's definition"), "description": text("a tool's definition")}]
    return row, words


@pytest.mark.parametrize("style", templates.STYLES)
def test_nothing_vanishes_without_a_message(style, tmp_path):
    assets = assets_with(tmp_path, templates.STYLES[style])
    headers = {
        token for token in ("<|im_start|>", "<|user|>", "<|bot|>", "[ASK]") if token in (templates.STYLES[style] or "")
    }
    for seed in range(60):
        row, words = random_row(random.Random(seed))
        examples, said = preview(assets, [PAIR, row])
        if "all their replies have weight 0: data, item 2" in said:
            assert len(examples) == 1 and not any(learned for _, learned in words.values())
            continue
        if "no reply is found in what the chat template makes of them: data, item 2" in said:
            assert len(examples) == 1 and not any(learned for kind, learned in words.values() if kind not in said)
            continue
        example = examples[1]
        missing = {kind for word, (kind, _) in words.items() if word not in example["text"]}
        named = {kind for kind, _ in words.values() if f"have {kind} that the chat template drops" in said}
        assert named == missing, (seed, said)
        for word, (kind, learned) in words.items():
            if kind != "a tool call" or kind not in missing:
                assert (word in example["target"]) == bool(learned and word in example["text"]), (seed, word)
        tokens, target = example["tokens"], example["target_tokens"]
        assert tokens.count(BOS) == int(style in ("one_call", "brackets", "cut_reasoning")) and BOS not in tokens[1:]
        assert target[-1] == END and target[0] != END and END + END not in example["target"]
        assert not headers.intersection(target), (seed, example["target"])
        assert ("quote a special token" in said) or example["text"].count(END) == tokens.count(END)


@pytest.mark.parametrize("style", ["json_calls", "thinking", "one_call", "brackets", "cut_reasoning"])
def test_arguments_as_json_text_are_trained_as_an_object_is(style, tmp_path):
    assets = assets_with(tmp_path, templates.STYLES[style])
    rows = [[QUESTION, reply(None, tool_calls=[call(x)])] for x in ({"city": "Oslo"}, '{"city": "Oslo"}')]
    (as_object, as_text), said = preview(assets, rows)
    assert as_text == as_object and "Oslo" in as_text["target"] and "\\" not in as_text["target"]
    assert "drops" not in said


def test_the_text_is_what_transformers_renders(tmp_path):
    messages = [QUESTION, reply("Looking.", reasoning_content="Ask.", tool_calls=[call({"city": "Oslo"})])]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Tells it."}}]
    (example,), said = preview(assets_with(tmp_path, templates.THINKING), [{"messages": messages, "tools": tools}])
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert example["tokens"] == theirs.tokenize(theirs.apply_chat_template(messages, tools, tokenize=False))
    assert example["target"] == f"Ask.\n</think>\n\nLooking.<call=weather><city>Oslo</></call>{END}" and not said


@pytest.mark.parametrize(
    ("row", "kept", "message"),
    [
        ([QUESTION, reply(None, tool_calls=[call({})])], False, "have a tool call that the chat template drops"),
        ([QUESTION, reply("weather", tool_calls=[call({})])], True, "have a tool call that the chat template drops"),
        ([QUESTION, reply("No", weight=0)], False, "are left out, as all their replies have weight 0"),
        ([QUESTION, reply("Yes", weight=0.5)], True, "have a weight other than 0 or 1"),
        ([QUESTION, reply("a", reasoning="a")], True, "have reasoning that the chat template drops"),
        (PAIR | {"thinking": "Greet."}, True, "have reasoning that the chat template drops"),
        ([QUESTION, reply("Yes", citations=["Almanac"])], True, "have a message's field 'citations'"),
        ([QUESTION, reply("Yes"), QUESTION], True, "end with a message that has no reply"),
        ([reply("Hi"), QUESTION, reply("Yes")], True, "begin with a reply"),
        ([QUESTION, reply("Write <|im_start|> first")], True, "quote a special token"),
    ],
)
def test_what_is_not_trained_is_counted_and_named(row, kept, message, tmp_path):
    examples, said = preview(assets_with(tmp_path, tiny.CHATML), [PAIR, row])
    assert len(examples) == (2 if kept else 1) and f"1 of 2 rows {message}" in said and "data, item 2" in said


def test_unused_fields_and_an_unseen_prompt_ending_are_named(tmp_path):
    _, said = preview(assets_with(tmp_path, templates.CUT_REASONING), [PAIR | {"rationale": "Polite", "id": None}])
    assert "not used: 'rationale'." in said and "never show the ending" in said


def test_reasoning_beside_chosen_columns_is_named(tmp_path):
    rows = [{"q": "Hi", "a": "Hello", "reasoning": "Greet.", "id": 7}]
    (example,), said = preview(assets_with(tmp_path, templates.THINKING), rows, prompt_column="q", response_column="a")
    assert example["target"] == f"Hello{END}" and said.endswith("not used: 'reasoning'.")


@pytest.mark.parametrize("closed", ["", END, f"{END}\n"])
def test_a_replys_own_tokens_are_one_token_each(closed, tmp_path):
    assets = assets_with(tmp_path, templates.THINKING, special=["<|label|>", "<think>", "</think>"])
    (example,), said = preview(assets, [{"prompt": "Hi", "completion": f"<think>a</think><|label|>{closed}"}])
    assert example["target_tokens"] == ["a", "Ċ", "</think>", "Ċ", "Ċ", "<|label|>", END] and not said


@pytest.mark.parametrize(("first", "last"), [("", ""), (BOS, END), (BOS, f"{END}\n"), (BOS * 2, END * 2)])
def test_the_first_and_last_tokens_occur_once_without_a_template(first, last, tmp_path):
    assets = assets_with(tmp_path, None, "metaspace")
    rows = [f"{first}a<|label|>{last}", {"prompt": f"{first}a", "completion": f"<|label|>{last}"}]
    dataset = dataset_of(assets, rows, raw=True)
    for example in dataset.preview():
        assert [token for token in example["tokens"] if token != "▁"] == [BOS, "a", "<|label|>", END]
    assert dataset.assets.stop_ids == assets.stop_ids


def test_every_token_of_a_text_is_trained_once(tmp_path):
    assets = assets_with(tmp_path, None)
    for length in range(1, 12):
        text = "abcdefghijk"[:length]
        examples, _ = preview(assets, [text], train={"max_seq_length": 4})
        assert "".join(example["target"] for example in examples) == text[1:] + END


def test_the_result_generates_with_the_settings_it_was_trained_with(tmp_path):
    llm = tiny.llm("dense", templates.write_tokenizer(tmp_path / "tokenizer", templates.THINKING))
    options = {"train": {"max_steps": 1}, "eval": {"max_new_tokens": 0}}

    def prompt_tokens(model, **settings):
        return model.complete("Hi", max_new_tokens=1, template_kwargs=settings).prompt_tokens

    thinking, direct = prompt_tokens(llm), prompt_tokens(llm, enable_thinking=False)
    llm.finetune([PAIR], tmp_path / "plain", method="lora", **options)
    loaded = LLM.load(tmp_path / "plain")
    assert prompt_tokens(llm) == prompt_tokens(loaded) == direct > thinking
    assert prompt_tokens(loaded, enable_thinking=True) == thinking
    theirs = AutoTokenizer.from_pretrained(tmp_path / "plain")
    assert theirs.apply_chat_template([QUESTION], tokenize=False, add_generation_prompt=True).endswith("</think>\n\n")

    loaded.finetune([PAIR | {"reasoning": "Greet."}], tmp_path / "reasoning", **options)
    assert prompt_tokens(LLM.load(tmp_path / "reasoning")) == thinking
    assert (tmp_path / "reasoning/chat_template.jinja").read_text().count("set enable_thinking") == 1


def test_template_kwargs_reach_the_template(tmp_path):
    assets = assets_with(tmp_path, "{{ motto }}" + tiny.CHATML)
    motto = 'It\'s "100%}" é\n\\'
    (example,), _ = preview(assets, [PAIR], template_kwargs={"motto": motto})
    assert example["text"].startswith(f"{motto}<|im_start|>user")
    with pytest.raises(LitCacheError, match="cannot set 'tools'"):
        preview(assets, [PAIR], template_kwargs={"tools": []})


def test_a_dry_run_shows_each_token_of_a_file_in_any_encoding(folder, tmp_path, capsys):
    (tmp_path / "a.csv").write_bytes(f"prompt,completion\n{GREETING} {END},a{END}\n".encode("cp1251"))
    assert main(["finetune", str(folder), "--data", str(tmp_path / "a.csv"), "--dry_run", "--encoding", "cp1251"]) == 0
    example = json.loads(capsys.readouterr().out)
    assert f"{GREETING} {END}{END}" in example["text"] and example["tokens"].count(END) == 2
    assert example["target_tokens"] == ["a", END]


def test_a_dry_run_to_ascii_output_is_still_json(folder, tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(json.dumps([GREETING]))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(output := io.BytesIO(), "ascii"))
    assert main(["finetune", str(folder), "--data", str(tmp_path / "a.json"), "--dry_run"]) == 0
    assert json.loads(output.getvalue())["text"] == GREETING + END


def test_parquet_gives_the_rows_that_json_does(tmp_path, monkeypatch):
    records = [{"messages": [QUESTION, reply(tool_calls=[call(x)])]} for x in ({"city": "Oslo"}, {"days": 3})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "train-00000.parquet")
    rows = read_rows(tmp_path, DataArgs()).train
    assert [row.messages for row in rows] == [record["messages"] for record in records]
    assert rows[1].place.endswith("row 2")
    (tmp_path / "bad.parquet").write_text("prompt,completion")
    with pytest.raises(LitCacheError, match="as Parquet"):
        read_rows(tmp_path / "bad.parquet", DataArgs())
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(LitCacheError, match=r"litcache\[parquet\]"):
        read_rows(tmp_path / "train-00000.parquet", DataArgs())


def write_parquet(path, records):
    names = dict.fromkeys(name for record in records for name in record)
    pyarrow.parquet.write_table(pyarrow.table({name: [record.get(name) for record in records] for name in names}), path)


@pytest.mark.parametrize(
    ("whole", "gap"),
    [
        ({"prompt": "a", "completion": "b"}, "prompt"),
        ({"prompt": "a", "completion": "b"}, "completion"),
        ({"text": "a", "id": "1"}, "text"),
        ({"messages": json.dumps([QUESTION, reply("b")]), "id": "1"}, "messages"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*'id'")
def test_a_null_is_left_out_as_a_blank_cell_is(whole, gap, tmp_path):
    records = [whole, whole | {gap: None}]
    write_parquet(tmp_path / "a.parquet", records)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([whole, *(record.values() for record in records)])
    for data in (tmp_path / "a.parquet", tmp_path / "a.jsonl", tmp_path / "a.csv", [whole, whole | {gap: math.nan}]):
        with pytest.warns(UserWarning, match=f"1 of 2 rows are left out, as empty: .*field '{gap}'"):
            assert len(read_rows(data, DataArgs()).train) == 1


def test_rows_of_several_shapes_share_a_parquet_file(tmp_path):
    records = [{"instruction": "a", "output": "b"}, {"prompt": "c", "answer": "d"}, {"text": "e"}]
    records.append({"messages": [QUESTION, reply("f")]})
    write_parquet(tmp_path / "a.parquet", records)
    ours, expected = (read_rows(data, DataArgs()).train for data in (tmp_path / "a.parquet", records))
    assert [row[1:] for row in ours] == [row[1:] for row in expected] and len(ours) == 4


def test_a_date_or_a_decimal_is_not_put_in_quotes(tmp_path):
    write_parquet(tmp_path / "a.parquet", [{"prompt": date(1984, 5, 6), "completion": Decimal("1.50")}])
    (row,) = read_rows(tmp_path / "a.parquet", DataArgs()).train
    assert [message["content"] for message in row.messages] == ["1984-05-06", "1.50"]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_grows_by_little_more_than_the_ids(name, tmp_path):
    assets = assets_with(tmp_path, tiny.CHATML)
    line = json.dumps({"prompt": "a b " * 100, "completion": "c d " * 100}) if name == "a.jsonl" else "a b " * 200
    peaks = []
    for lines in (1, 200, 600):  # the first fills the caches
        (tmp_path / name).write_text(f"{line}\n" * lines)
        tracemalloc.start()
        dataset_of(assets, tmp_path / name)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] - peaks[1] < 14 * 400 * len(line)  # each byte is a token; a list of ids alone would take 8


@pytest.mark.parametrize("raw", [False, True])
def test_only_the_beginning_of_a_huge_row_is_tokenised(raw, tmp_path, monkeypatch):
    original, lengths = tokenizer_module.token_windows, []

    def token_windows(core, text, limit=None):
        lengths.append(len(text))
        return original(core, text, limit)

    monkeypatch.setattr(tokenizer_module, "token_windows", token_windows)
    rows = [{"prompt": "a " * 200_000, "completion": "b"}, {"prompt": "a", "completion": "b " * 200_000}]
    (example,), said = preview(assets_with(tmp_path, tiny.CHATML), rows, raw=raw, train={"max_seq_length": 64})
    assert len(example["tokens"]) == 64 and END not in example["target"] and sum(lengths) < 40_000
    assert "1 of 2 rows are left out, as the prompt fills" in said and "1 of 2 rows are cut short" in said
