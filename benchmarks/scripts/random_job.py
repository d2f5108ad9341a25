"""Write a random Llama, and rows for it, with no network: `random_job.py FOLDER large|small`.

The large one has the sizes of Llama 3.2 1B. Each token is a word, so rows have known lengths.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import torch
import transformers

SIZES = {
    # vocabulary, width, inner width, layers, heads, KV heads; rows, and their most words
    "large": (128_256, 2048, 8192, 16, 32, 8, 512, 1000),
    "small": (512, 64, 128, 2, 4, 2, 32, 40),
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}<:>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant<:>{% endif %}"
)

folder = Path(sys.argv[1])
vocabulary, width, inner, layers, heads, kv_heads, rows, most = SIZES[sys.argv[2]]
special = ["<unk>", "<s>", "</s>", "<:>"]
words = ["user", "assistant", *(f"w{index}" for index in range(vocabulary - len(special) - 2))]
ids = {token: index for index, token in enumerate(special + words)}
backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
backend.add_special_tokens(special)
transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
).save_pretrained(folder / "model")

config = transformers.LlamaConfig(
    vocab_size=vocabulary,
    hidden_size=width,
    intermediate_size=inner,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=kv_heads,
    tie_word_embeddings=True,
)
torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder / "model")

draw = random.Random(0)


def text(longest):
    return " ".join(draw.choices(words, k=draw.randint(longest // 8, longest)))


lines = (json.dumps({"question": text(most // 4), "answer": text(most)}) for _ in range(rows))
(folder / "rows.jsonl").write_text("\n".join(lines) + "\n")
