"""A vocabulary in tiktoken's format, against tiktoken."""

import base64
import json
import subprocess

import pytest
import tiktoken
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import ours
import references
import tiny

UPPER, LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in [r"\p{Lu}\p{Lt}", r"\p{Ll}"])
WORDS = [
    rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?" for word in [f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*"]
]
PATTERN = "|".join(
    [r"[\p{Han}]+", *WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"]
)
TEMPLATE = (
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>{% endif %}"
)
AWKWARD = "你好world中文 HTTPServer's camelCase I'LL 1234567 \t\r\n\n   é\u0301 🙂 aaaaaaaaaaa ======\n"


def save(folder):
    """SmolLM2's vocabulary as Kimi stores its own."""
    byte_of = {char: byte for byte, char in bytes_to_unicode().items()}
    vocabulary = transformers.AutoTokenizer.from_pretrained(references.SMOL).get_vocab()
    learned = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)[17:]]
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys([*(bytes([b]) for b in range(256)), *learned]))}
    special = {"<|im_end|>": len(ranks) + 2, "<|im_user|>": len(ranks) + 3, "<|im_assistant|>": len(ranks) + 10}
    tiny.target(folder, "llama", vocab_size=len(ranks) + 256)
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("".join(lines))
    config = {"tokenizer_class": "TikTokenTokenizer", "chat_template": TEMPLATE}
    config["added_tokens_decoder"] = {id: {"content": text, "special": True} for text, id in special.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return tiktoken.Encoding("test", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def test_ids_and_masks(tmp_path):
    encoding, pairs = save(tmp_path), references.read_lines(ours.data("conversations/gsm8k_test.jsonl"))[:300]
    pairs.append({"question": AWKWARD, "answer": AWKWARD[::-1]})
    for row, pair in zip(ours.tokens(tmp_path, pairs), pairs, strict=True):
        reply = f"{pair['answer']}<|im_end|>"
        text = f"<|im_user|>{pair['question']}<|im_end|><|im_assistant|>{reply}"
        assert row["ids"] == encoding.encode(text, allowed_special="all")
        assert encoding.decode([id for id, counts in zip(row["ids"], row["mask"], strict=True) if counts]) == reply


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("tiktoken.model", "version https://git-lfs.github.com/spec/v1\n", "line 1 is not a token"),
        ("tiktoken.model", "AA== 0\n", "no token for the byte 1"),
        ("tokenizer_config.json", '{"tokenizer_class": "QWenTokenizer"}', "QWenTokenizer"),
    ],
)
def test_what_cannot_be_read_is_named(file, text, cause, tmp_path):
    save(tmp_path)
    (tmp_path / file).write_text(text)
    data = ours.ROOT / "pipelines" / "data" / "sample.jsonl"
    ran = subprocess.run([ours.BINARY, "data", data, "--model", tmp_path], capture_output=True, text=True)
    assert ran.returncode and cause in ran.stderr
