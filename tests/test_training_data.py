"""Data as people save it, and which of its tokens are trained on."""

import json

import pytest
import tiny
from tokenizers import Tokenizer

from litcache import LLM, LitCacheError
from litcache.cli import main
from litcache.finetune.options import DataArgs
from litcache.finetune.reading import read_rows
from litcache.text.loss_mask import ReplyEncoder

PAIR = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Yes,\nplease"}]
ALPACA = {"instruction": "Café?", "output": "Yes,\nplease"}
LINE = json.dumps(ALPACA)
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{{ m.content if loop.last else m.content.split('</think>')[-1].lstrip() }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_rows(tmp_path / name, DataArgs(**options)).train


@pytest.mark.parametrize(
    "record",
    [
        ALPACA,
        ALPACA | {"input": ""},
        ALPACA | {"input": None, "system": None},
        {"Prompt": "Café?", "Completion": "Yes,\nplease"},
        {"conversations": [{"from": "Human", "value": "Café?"}, {"from": "GPT", "value": "Yes,\nplease"}]},
        {"messages": PAIR},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in PAIR]},
        {"prompt": PAIR[:1], "completion": PAIR[1:]},
        PAIR,
    ],
)
def test_records(record, tmp_path):
    assert [row.messages for row in read(tmp_path, "a.json", json.dumps([record] * 2))] == [PAIR] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", f"{LINE}\n\n{LINE}\n"),
        ("a.jsonl", json.dumps([ALPACA] * 2, indent=2)),
        ("a.json", json.dumps({"data": [ALPACA] * 2})),
        ("a.json", json.dumps({name: {"0": cell, "7": cell} for name, cell in ALPACA.items()})),
        ("a.json", json.dumps({name: [cell] * 2 for name, cell in ALPACA.items()})),
        ("a.json", json.dumps({"messages": {"0": PAIR, "1": PAIR}})),
        ("a.json", json.dumps({"messages": [PAIR] * 2})),
        ("a.jsonl", f"{LINE}\r\n{LINE}".encode("utf-8-sig")),
        ("a.txt", f"{LINE}\n{LINE}".encode("utf-16")),
        ("a.csv", ("prompt,completion\r\n" + 'Café?,"Yes,\r\nplease"\r\n' * 2).encode("utf-8-sig")),
        ("a.csv", (" Prompt ;COMPLETION\n" + 'Café?;"Yes,\nplease"\n' * 2).encode("cp1252")),
        ("a.tsv", "prompt\tcompletion\n" + 'Café?\t"Yes,\nplease"\n' * 2),
        ("a.csv", "My data,,\n\n,prompt,completion\n" + '0,Café?,"Yes,\nplease"\n,,\n' * 2),
    ],
)
def test_containers(name, content, tmp_path):
    assert [row.messages for row in read(tmp_path, name, content)] == [PAIR] * 2


def test_cells_are_text(tmp_path):
    content = f"q,a\n{'x' * 200_000},007\nNone,null\nblank,\n"
    with pytest.warns(UserWarning, match="line 4, field 'a'"):
        rows = read(tmp_path, "a.csv", content, prompt_column="q", response_column="A")
    assert [row.messages[1]["content"] for row in rows] == ["007", "null"]


def test_a_folder_has_its_own_validation(tmp_path):
    for name, count in (("train.jsonl", 3), ("valid.jsonl", 2), ("test.jsonl", 1)):
        (tmp_path / name).write_text(f"{LINE}\n" * count)
    with pytest.warns(UserWarning, match=r"not used: test\.jsonl"):
        assert list(map(len, read_rows(tmp_path, DataArgs()))) == [3, 2]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", f'{LINE}\n{{"instruction": "x"}}', "a.jsonl, line 2, field 'output'"),
        ("a.jsonl", f"{LINE}\n{LINE}\n{LINE[:-3]}", "a.jsonl, line 3 is not valid JSON"),
        ("a.json", f"[\n{LINE},\n\n7]", "line 4, item 2 is 7"),
        ("a.json", '[{"prompt": "a", "chosen": "b", "rejected": "c"}]', "'chosen' and 'rejected'"),
        ("a.json", '[{"messages": [{"role": "wizard", "content": "b"}]}]', "message 1: the role 'wizard'"),
        ("a.csv", "ref,mr\na,b", "columns 'ref', 'mr'"),
        ("a.csv", "prompt,completion\na,b,c", "line 2 has 3 cells"),
        ("a.csv", "", "no examples"),
    ],
)
def test_a_bad_row_is_named(name, content, cause, tmp_path):
    with pytest.raises(LitCacheError, match=cause):
        read(tmp_path, name, content)


def test_a_dry_run_shows_what_is_trained(folder, tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps(ALPACA | {"input": "Now", "system": "Be kind"}) + '\n{"text": "Hi"}')
    assert main(["finetune", str(folder), "--data", str(tmp_path / "a.jsonl"), "--dry_run"]) == 0
    chat, text = map(json.loads, capsys.readouterr().out.splitlines())
    assert chat["text"].startswith("<|im_start|>system\nBe kind<|im_end|>\n<|im_start|>user\nCafé?\n\nNow<|im_end|>")
    assert (chat["target"], text["text"]) == ("Yes,\nplease<|im_end|>", "Hi<|im_end|>")


def test_three_turns_under_a_template_that_rewrites_history(tmp_path):
    tokenizer = tiny.llm("dense", tiny.write_tokenizer(tmp_path, template=FORGETFUL)).tokenizer
    turns = [(f"q{n}", f"<think>{n}</think> a{n}") for n in range(3)]
    messages = [
        {"role": role, "content": x} for turn in turns for role, x in zip(("user", "assistant"), turn, strict=True)
    ]
    ids, replies, *_ = ReplyEncoder(tokenizer, [2]).encode(messages, None, 999)
    assert tokenizer.decode(ids, False).count("<think>") == 1 and ids == tokenizer.encode(tokenizer.decode(ids, False))
    shown = [tokenizer.decode(ids[reply.start : reply.stop], False) for reply in replies]
    assert shown == ["a0<|im_end|>", "a1<|im_end|>", "<think>2</think> a2<|im_end|>"]


def test_a_token_that_spans_the_prompts_end_is_trained(tmp_path):
    core = json.loads(Tokenizer.from_file(str(tiny.write_tokenizer(tmp_path) / "tokenizer.json")).to_str())
    core["model"]["vocab"]["ĊĊ"], core["model"]["merges"] = 259, [["Ċ", "Ċ"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(core))
    tokenizer = tiny.llm("dense", tmp_path).tokenizer
    messages = [PAIR[0], {"role": "assistant", "content": "\n\n\nA"}]
    ids, (reply,), *_ = ReplyEncoder(tokenizer, [2]).encode(messages, None, 999)
    assert ids[reply.start] == 259 and ids[reply.stop - 1] == 2
    assert tokenizer.decode(ids[: reply.start]).endswith("assistant")


def test_rows_whose_prompt_fills_the_limit_are_named(folder, tmp_path):
    rows = [{"prompt": "a" * length, "completion": "b"} for length in (1, 90, 2, 3)]
    options = {"train": {"max_seq_length": 40, "global_batch_size": 16, "epochs": 1}, "eval": {"max_new_tokens": 0}}
    with pytest.warns(UserWarning, match=r"1 of 4 rows are left out.*item 2"):
        assert len(LLM.load(folder).finetune(rows, tmp_path / "out", **options)) == 1
    with pytest.raises(LitCacheError, match="1 of 1 rows are left out, as the prompt fills"):
        LLM.load(folder).finetune(rows[1:2], tmp_path / "other", **options)


def test_no_field_of_the_prompt_is_lost(tmp_path):
    record = {"question": "q", "context": "c", "answer": "a", "system_prompt": "s", "history": [["h", "i"]]}
    assert [m["content"] for m in read(tmp_path, "a.json", json.dumps(record))[0].messages] == [*"shi", "q\n\nc", "a"]
    with pytest.warns(UserWarning, match="plain text, without 'label'"):
        read(tmp_path, "a.csv", "text,label\nCold soup,bad")
    with pytest.raises(LitCacheError, match="columns 'review', 'label'"):
        read(tmp_path, "a.csv", "review,label\nCold soup,bad\ntext,good\nother,x")


def test_a_tsv_that_quotes_nothing(tmp_path):
    rows = read(tmp_path, "a.tsv", 'prompt\tcompletion\na\t"open\nb\t"Hi" she said\n')
    assert [row.messages[1]["content"] for row in rows] == ['"open', '"Hi" she said']


def test_only_whole_words_sort_a_folder(tmp_path):
    for name in ("alice.txt", "constraints.txt", "interval.txt"):
        (tmp_path / name).write_text(name)
    assert len(read_rows(tmp_path, DataArgs()).train) == 3


def test_the_cells_of_columns_are_matched_by_their_keys(tmp_path):
    table = {"prompt": {"x": "a", "y": "b"}, "completion": {"y": "B", "x": "A"}}
    rows = read(tmp_path, "a.json", json.dumps(table))
    assert [[message["content"] for message in row.messages] for row in rows] == [["a", "A"], ["b", "B"]]


@pytest.mark.filterwarnings("ignore:These fields")
@pytest.mark.parametrize(
    "record", [{"prompt": PAIR[:1], "completion": PAIR[1:]}, {"messages": PAIR, "tags": ["food", "short"]}]
)
def test_a_lone_record_of_lists_is_not_taken_for_columns(record, tmp_path):
    assert [row.messages for row in read(tmp_path, "a.jsonl", json.dumps(record))] == [PAIR]


def test_a_table_in_a_text_file_is_named(tmp_path, recwarn):
    read(tmp_path, "a.txt", "Question, she said, and I will answer\nif I can.")
    assert not recwarn
    with pytest.warns(UserWarning, match="begins like a table"):
        read(tmp_path, "a.txt", "Prompt\tCompletion\r\na\tb\r\n".encode("utf-16"))
    with pytest.warns(UserWarning, match="taken as plain text"):
        read(tmp_path, "a.yaml", "- prompt: a\n  completion: b\n")


@pytest.mark.parametrize(
    ("given", "lacking"), [("prompt_column", "response_column"), ("response_column", "prompt_column")]
)
def test_naming_one_column_of_a_pair_asks_for_the_other(given, lacking, tmp_path):
    with pytest.raises(LitCacheError, match=f"must have 'review' and .*{lacking}"):
        read(tmp_path, "a.csv", "review,label\nCold soup,bad\n", **{given: "review"})


def test_a_cell_that_python_printed_says_how_to_save_it(tmp_path):
    with pytest.raises(LitCacheError, match=r"line 2, field 'messages' is written as Python.*json\.dumps"):
        read(tmp_path, "a.csv", f'id,messages\n1,"{PAIR}"\n')


def test_data_that_is_no_list_says_how_to_make_one():
    with pytest.raises(LitCacheError, match=r"list of rows, not generator.*list\(data\)"):
        read_rows((row for row in [ALPACA]), DataArgs())
