"""Every template over every public conversation, against transformers; and Parquet as pyarrow writes it."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest
import transformers

import ours
import references
from test_chat import CALL, GENERATED, PLAIN, TOOL, chat, supervised, with_template

ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def from_sharegpt(row):
    """The messages and tools that a ShareGPT row stands for."""
    messages, calls = [], 0
    for turn in row["conversations"]:
        if turn["from"] == "function_call":
            calls += 1
            call = {"id": f"call{calls:05}", "type": "function", "function": json.loads(turn["value"])}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        else:
            answers = {"tool_call_id": f"call{calls:05}"} if turn["from"] == "observation" else {}
            messages.append({"role": ROLES[turn["from"]], "content": turn["value"]} | answers)
    return messages, [{"type": "function", "function": tool} for tool in json.loads(row.get("tools", "[]"))] or None


@pytest.fixture(scope="module")
def public(tmp_path_factory):
    """The files of conversations, and the messages and tools of all their rows."""
    arrays = [
        ours.data(f"conversations/{name}.json") for name in ["glaive_toolcall_en_demo", "sharegpt_dummy_conversation"]
    ]
    pairs = ours.data("conversations/gsm8k_test.jsonl")
    questions = {
        row["question_id"]: row for row in references.read_lines(ours.data("conversations/mt_bench_question.jsonl"))
    }
    answered = [
        chat(
            zip(
                ["user", "assistant"] * 2,
                sum(zip(questions[row["question_id"]]["turns"], row["choices"][0]["turns"], strict=True), ()),
                strict=True,
            )
        )
        for row in references.read_lines(ours.data("conversations/mt_bench_reference_answers.jsonl"))
    ]
    joined = ours.write_lines(tmp_path_factory.mktemp("data") / "mt.jsonl", [{"messages": one} for one in answered])
    chats = [from_sharegpt(row) for file in arrays for row in json.loads(file.read_text())]
    chats += [(messages, None) for messages in [*map(references.as_chat, references.read_lines(pairs)), *answered]]
    return [*arrays, pairs, joined], chats


@pytest.mark.parametrize("name", GENERATED)
def test_the_text_is_transformers_own_and_the_mask_is_the_replies(name, public, tmp_path):
    (files, chats), tokenizer, refused = public, with_template(name, tmp_path), 0
    rows = [row for file in files for row in ours.file_tokens(tmp_path, file)]
    ends = "|".join(re.escape(re.search(r"(<[^<]+)$", text)[1]) for text in GENERATED[name])
    for row, (messages, tools) in zip(rows, chats, strict=True):
        if name == "deepseekv3":  # It takes arguments only as text.
            messages = json.loads(json.dumps(messages))
            for function in (call["function"] for message in messages for call in message.get("tool_calls", [])):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        try:
            text = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
        except Exception:
            assert "the chat template refuses it" in row["cause"]
            refused += 1
            continue
        assert "ids" in row, (row, text)
        # Byte-level tokens stand for their text exactly, so equal ids are equal bytes.
        assert row["ids"] == tokenizer(text, add_special_tokens=False)["input_ids"], text
        replies, runs = [m for m in messages if m["role"] == "assistant"], supervised(tokenizer, row)
        assert len(runs) == len(replies), (runs, text)
        for run, reply in zip(runs, replies, strict=True):
            if "tool_calls" in reply:
                # SmolLM3's template leaves calls out.
                assert reply["tool_calls"][0]["function"]["name"] in run or name == "smollm3", (run, text)
                assert re.search(rf"({ends}|<\|call\|>|<\|eom_id\|>|<\|tool_response>)$", run), run
                continue
            opening = r"(<\|channel\|>final<\|message\|>|(<think>)?\s*</think>\n\n?)?"
            words = re.escape(tokenizer.decode(tokenizer(reply["content"].strip())["input_ids"]))
            assert re.fullmatch(rf"{opening}\s*{words}\s*({ends})", run), (run, text)
    print(name, "rows", len(rows), "refused by both", refused)
    assert refused < len(rows) / 10


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gptoss"])
@pytest.mark.parametrize("reasons", [(True, True), (True, False), (False, True)])
def test_reasoning_over_two_turns(name, reasons, tmp_path):
    tokenizer, messages = with_template(name, tmp_path), chat(PLAIN)
    for message, thought, reasoned in zip(messages[1::2], ["Early thought", "Late thought"], reasons, strict=True):
        message |= {"reasoning_content": thought, "thinking": thought} if reasoned else {}
    for options in [{}, {"preserve_thinking": True}]:
        flags = [f"--template-option={key}={value}" for key, value in options.items()]
        (row,) = ours.tokens(tmp_path, [{"messages": messages}], *flags)
        assert row["ids"] == tokenizer.apply_chat_template(messages, **options)["input_ids"]
        first, second = supervised(tokenizer, row)
        assert "One." in first and "Two" in second and ("Late thought" in second) == reasons[1]
        assert ("Early thought" in first) == ("Early thought" in tokenizer.decode(row["ids"]))


@pytest.mark.parametrize("name", ["smollm3", "qwen3_6"])
def test_template_options_reach_the_template(name, tmp_path):
    tokenizer = with_template(name, tmp_path)
    (row,) = ours.tokens(tmp_path, [{"messages": chat(PLAIN)}], "--template-option=enable_thinking=false")
    assert row["ids"] == tokenizer.apply_chat_template(chat(PLAIN), enable_thinking=False)["input_ids"]
    assert supervised(tokenizer, row)[1] == "<b>Two</b>.<|im_end|>"


def test_a_text_row_has_the_tokenizers_ids():
    (row,) = ours.tokens(references.SMOL, [{"text": "Plain  text, é 12."}])
    assert row["ids"] == transformers.AutoTokenizer.from_pretrained(references.SMOL)("Plain  text, é 12.")["input_ids"]
    assert all(row["mask"])


@pytest.mark.parametrize("compression", ["none", "snappy", "gzip", "zstd", "lz4", "brotli"])
def test_parquet_gives_the_rows_of_json(compression, tmp_path):
    with_template("qwen3", tmp_path)
    calling = chat([("user", "Call it."), ("assistant", ""), ("tool", "42"), ("assistant", "Done.")])
    calling[1]["tool_calls"] = [CALL]
    other = json.loads(json.dumps(calling))
    other[1]["tool_calls"][0]["function"]["arguments"] = {"other": 1.5}
    rows = [
        {"messages": chat(PLAIN)},
        {"messages": calling, "tools": json.dumps([TOOL])},
        {"messages": other},
        {"question": "Q?", "answer": "A."},
        {"input_ids": [5, 6, 7], "loss_mask": [False, True, True]},
    ]
    columns = {key: [row.get(key) for row in rows] for key in {key for row in rows for key in row}}
    table = pyarrow.table(columns | {"when": pyarrow.array([1] * 5, pyarrow.timestamp("ns")), "image": [b"\xff"] * 5})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet", compression=compression, row_group_size=2)
    found = ours.file_tokens(tmp_path, tmp_path / "rows.parquet")
    assert found == ours.tokens(tmp_path, rows) and all("ids" in row for row in found)


def test_parquet_with_lists_of_json_values(tmp_path):
    with_template("qwen3", tmp_path)
    row = {"messages": chat(PLAIN), "tools": [TOOL]}
    texts = {key: pyarrow.array([[*map(json.dumps, values)]]) for key, values in row.items()}
    columns = {key: column.cast(pyarrow.list_(pyarrow.json_())) for key, column in texts.items()}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "rows.parquet")
    found = ours.file_tokens(tmp_path, tmp_path / "rows.parquet")
    assert found == ours.tokens(tmp_path, [row]) and "ids" in found[0]
