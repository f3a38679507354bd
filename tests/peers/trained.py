"""A small Qwen3 with its own tokenizer, briefly trained on a GPU, so that a drafter has something to learn."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import references

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY, WINDOW = 2048, 256


def tokenizer_for(texts: list[str]) -> Any:
    """A byte-level BPE with a chat template and one spare token."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    special, alphabet = ["<|start|>", "<|end|>", "<|spare|>"], tokenizers.pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet)
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|end|>", chat_template=TEMPLATE)


def target(folder: Path, rows: list[dict[str, Any]], steps: int = 300) -> Path:
    """Trains on GSM8K rows, and saves the model in bf16 with its tokenizer."""
    torch.manual_seed(0)
    tokenizer = tokenizer_for([text for row in rows for text in (row["question"], row["answer"])])
    chats = tokenizer.apply_chat_template([references.as_chat(row) for row in rows])["input_ids"]
    text = torch.tensor([token for chat in chats for token in chat], device="cuda")
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": VOCABULARY}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, **heads, eos_token_id=1)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    for _ in range(steps):
        batch = text[torch.randint(len(text) - WINDOW, (32, 1), device="cuda") + torch.arange(WINDOW, device="cuda")]
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(batch, labels=batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
