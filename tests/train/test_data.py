"""Data files, the forms of chat data, and which tokens the loss covers."""

import gzip
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from runlore import RunloreError
from runlore.train.conversations import IGNORED, PLAIN_TEMPLATE, parse_conversation, tokenize
from runlore.train.corpus import read_corpus
from runlore.train.sources import Source

ROWS = [{"prompt": "caf\u00e9, ", "completion": "one"}, {"prompt": "b", "completion": "two"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", "Bye"), ("assistant", "So long")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]
CHATML = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ CONTENT }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def read(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [chat for _, chat in read_corpus(Source((path,)), None, parse_conversation, 0, print).training()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES + "\n\n"),
        ("a.jsonl", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", LINES),
        ("a.csv", 'prompt, completion \n"caf\u00e9, ", one\n  \nb, two\n'),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("a.csv", 'prompt,completion\n"caf\u00e9, ",one\nb,two\n,\n'),
        ("a.csv", "prompt;completion\ncaf\u00e9, ;one\nb;two\n"),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_file_form_gives_the_same_rows(name, content, tmp_path):
    assert read(tmp_path / name, content) == [("caf\u00e9, ", "one"), ("b", "two")]


def test_parquet_and_text(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    (tmp_path / "a.txt").write_text("one\ntwo\n\n\nthree\n")
    rows = list(Source((tmp_path / "a.parquet", tmp_path / "a.txt")))
    assert [row for _, row in rows] == [*ROWS, {"text": "one\ntwo"}, {"text": "three"}]
    assert rows[-1][0].endswith("a.txt, line 5")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt": "a", "completion"', "not JSON"),
        ("[1]", "must be an object"),
        ('{"question": "a"}', "it has 'question'; expected messages"),
        ('{"prompt": "a"}', "'completion' is missing"),
        ('{"prompt": "a", "completion": 5}', "'completion' is not text"),
        ('{"prompt": "a", "completion": " "}', "empty"),
        ('{"prompt": "a", "completion": "\\ud800"}', "surrogate"),
        ('{"messages": [{"role": "user", "content": "a"}]}', "no answer"),
        ('{"messages": []}', "no answer"),
        ('{"messages": [{"role": "wizard", "content": "a"}]}', "'wizard' is no role"),
        ('{"messages": "hello"}', "not a list of messages"),
    ],
)
def test_a_bad_row_is_named_by_its_line(line, cause, tmp_path):
    with pytest.raises(RunloreError, match=rf"a\.jsonl, line 4: .*{cause}"):
        read(tmp_path / "a.jsonl", f"{LINES}\n{line}\n")


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES},
        {
            "conversations": [
                {"from": {"user": "human"}.get(role, "gpt"), "value": text} for role, text in TURNS
            ]
        },
        {"instruction": "Bye", "input": "", "output": "So long", "history": [["Hi", "Hello"]]},
    ],
)
def test_the_usual_forms_are_one_conversation(row):
    assert parse_conversation(row) == MESSAGES


@pytest.mark.parametrize(
    ("row", "template", "learnt"),
    [
        ({"messages": MESSAGES}, PLAIN_TEMPLATE, "Hello</s>\nSo long</s>\n"),
        ({"messages": MESSAGES}, CHATML.replace("CONTENT", "m.content"), "Hello</s>\nSo long</s>\n"),
        (
            {"messages": MESSAGES},
            CHATML.replace(
                "CONTENT", "('<think></think>' if loop.last and m.role == 'assistant' else '') + m.content"
            ),
            "Hello</s>\n<think></think>So long</s>\n",
        ),
        ({"prompt": MESSAGES[:3], "completion": MESSAGES[3:]}, PLAIN_TEMPLATE, "So long</s>\n"),
        ({"prompt": "Two and two:", "completion": " four"}, PLAIN_TEMPLATE, " four</s>"),
    ],
)
def test_the_loss_covers_the_answers_and_their_end_alone(row, template, learnt, base_model):
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    tokenizer.chat_template = template
    labels = tokenize(parse_conversation(row), tokenizer)["labels"]
    assert tokenizer.decode([label for label in labels if label != IGNORED]) == learnt


def test_no_part_of_a_row_is_dropped(tmp_path, base_model):
    assert read(tmp_path / "a.tsv", 'prompt\tcompletion\nSay\t"Hi\nInch\t5"\n') == [
        ("Say", '"Hi'),
        ("Inch", '5"'),
    ]
    assert (
        parse_conversation({"instruction": "Who?", "context": "Bob did", "response": "Bob"})[0]["content"]
        == "Who?\n\nBob did"
    )
    tokenizer = AutoTokenizer.from_pretrained(base_model)
    tokenizer.chat_template = "{{ tools[0].name }}" + PLAIN_TEMPLATE
    tokens = tokenize(parse_conversation({"messages": MESSAGES, "tools": '[{"name": "search"}]'}), tokenizer)
    assert tokenizer.decode(tokens["input_ids"]).startswith("search")
