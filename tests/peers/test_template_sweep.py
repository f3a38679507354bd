"""Every template of trl and llama.cpp with every kind of chat: transformers' ids, and a mask over the replies alone."""

import json
import re

import pytest
import tokenizers
import transformers

import ours
import source_packages
from test_chat import supervised

PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "It"}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}


def user(text="ASKED one"):
    return {"role": "user", "content": text}


def system(text):
    return {"role": "system", "content": text}


def reply(text="SAID one", **more):
    return {"role": "assistant", "content": text} | more


def call(text="", *arguments):
    calls = [
        {"id": f"abcdef12{number}", "type": "function", "function": {"name": "look", "arguments": given}}
        for number, given in enumerate(arguments or [{"x": "CALLED one"}])
    ]
    return reply(text, tool_calls=calls)


def result(text="FOUND one", number=0):
    return {"role": "tool", "name": "look", "tool_call_id": f"abcdef12{number}", "content": text}


THOUGHT = {"reasoning_content": "THOUGHT one", "thinking": "THOUGHT one"}
NUMBERS = {"x": "CALLED one", "a": 1e-05, "b": [2.0, True], "c": {"d": "é > 1"}}
CHATS = {
    "one turn": [user(), reply()],
    "two turns": [user(), reply(), user("ASKED two"), reply("SAID two")],
    "white space": [user("  ASKED one\n"), reply("\nSAID one  "), user("\nASKED two"), reply("SAID two\n")],
    "other scripts": [user("ASKED one 你好 🙂"), reply("SAID one é नमस्ते")],
    "a system message": [system("TOLD one"), user(), reply()],
    "an empty system message": [system(""), user(), reply()],
    "a system message of white space": [system(" \n"), user(), reply()],
    "two prompts in a row": [user(), user("ASKED two"), reply()],
    "two replies in a row": [user(), reply(), reply("SAID two")],
    "a greeting first": [system("TOLD one"), reply("SAID zero"), user(), reply()],
    "a prompt last": [user(), reply(), user("ASKED two")],
    "reasoning": [user(), reply(**THOUGHT)],
    "earlier reasoning": [user(), reply(**THOUGHT), user("ASKED two"), reply("SAID two")],
    "tools, unused": [user(), reply()],
    "tools, a call last": [user(), call()],
    "tools, a result": [user(), call(), result(), reply()],
    "tools, a result that is JSON text": [user(), call(), result('{"y": "FOUND one"}'), reply()],
    "tools, a result that is an object": [user(), call(), result({"n": 1.5, "y": "FOUND one"}), reply()],
    "tools, an object without text": [user(), call(), result({"FOUND one": [1, 2]}), reply()],
    "tools, numbers": [user(), call("", NUMBERS), result(), reply()],
    "tools, text beside a call": [user(), call("SAID zero"), result(), reply()],
    "tools, two calls": [
        *(user(), call("", {"x": "CALLED one"}, {"x": "CALLED two"})),
        *(result(), result("FOUND two", 1), reply()),
    ],
}


def byte_tokenizer(template):
    """A token for each byte, and for each of the template's markers."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    plain = tokenizers.Tokenizer(tokenizers.models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    plain.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=plain, bos_token="<s>", eos_token="</s>")
    markers = r"<[|\uff5c][\w▁:]+[|\uff5c]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]|<\|\w+>|<\w+\|>"
    tokenizer.add_tokens(sorted(set(re.findall(markers, template))), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def rendered(tokenizer, row):
    try:
        return tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)
    except Exception:
        return None


def header_of(tokenizer):
    """The first line of what opens a reply, if that names the speaker."""
    closed, opened = (
        tokenizer.apply_chat_template([user()], tokenize=False, add_generation_prompt=opens) for opens in (False, True)
    )
    line, *_ = opened.removeprefix(closed).strip().split("\n")
    return line if re.search("assistant|model|chatbot", line, re.IGNORECASE) else None


def fault(tokenizer, header, row, text, found):
    """What is wrong with our row for a chat that transformers renders as `text`."""
    markers = re.findall(r"(?:ASKED|TOLD|FOUND|SAID|CALLED) \w+", json.dumps(row["messages"]))
    if "cause" in found:
        is_dropped = any(marker not in text for marker in markers)
        return None if is_dropped and "drops" in found["cause"] else found["cause"]
    if found["ids"] != tokenizer.encode(text, add_special_tokens=False):
        return "other ids"
    runs = supervised(tokenizer, found)
    masked = "".join(runs)
    for marker in markers:
        if (marker in masked) != (marker in text and marker.startswith(("SAID", "CALLED"))):
            return f"{marker} in {masked!r}"
    # Within a reply of several parts, as with reasoning or calls, the model itself writes a header between them.
    has_parts = "THOUGHT" in masked or "CALLED" in masked
    if header and any(run.lstrip().startswith(header) if has_parts else header in run for run in runs):
        return f"a header in {runs!r}"
    return None


@pytest.mark.parametrize("package", source_packages.PACKAGES)
def test_published_templates(package, tmp_path):
    rows = [{"messages": chat} | ({"tools": [TOOL]} if "tools" in kind else {}) for kind, chat in CHATS.items()]
    faults, pairs = [], 0
    for path in source_packages.templates(package):
        tokenizer = byte_tokenizer(path.read_text())
        texts = [rendered(tokenizer, row) for row in rows]
        if not any(texts):
            continue
        tokenizer.save_pretrained(tmp_path / path.stem)
        (tmp_path / path.stem / "config.json").write_text("{}")
        ours_rows = ours.tokens(tmp_path / path.stem, rows)
        header = header_of(tokenizer) if rendered(tokenizer, {"messages": [user()]}) else None
        for kind, row, text, found in zip(CHATS, rows, texts, ours_rows, strict=True):
            pairs += text is not None
            if text is not None and (wrong := fault(tokenizer, header, row, text, found)):
                faults.append(f"{path.stem} | {kind} | {wrong}")
    print(f"{pairs} pairs", *faults, sep="\n")
    assert pairs > 1000 and faults == []
