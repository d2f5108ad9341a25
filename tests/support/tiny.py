"""Tiny random models, built by transformers itself.

Their sizes avoid the coincidences that hide bugs: weights are not square, heads are not KV heads
squared, and norms are not all ones.
"""

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "The quick brown fox jumps over the lazy dog, and the user asks the assistant for 12 or 345 "
    "things. It's a small world after all; red, green and blue are the colours of the morning."
)
VOCABULARY = 320
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}


def tokenizer(text=TEXT, chat_template=CHAT_TEMPLATE):
    """A byte-level BPE of VOCABULARY tokens, whose pad token is its end token."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = byte_level(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=byte_level.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([text], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=chat_template,
    )


def model(model_type="llama", seed=0, **settings):
    torch.manual_seed(seed)
    settings = SIZES | {"tie_word_embeddings": True, "initializer_range": 0.1} | settings
    built = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **settings)
    )
    with torch.no_grad():
        for parameter in built.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
        # transformers leaves the pad token's row at zero, and here it is the end token too.
        built.get_input_embeddings().weight[SIZES["pad_token_id"]].normal_(0, 0.1)
    return built.eval()


def tuned(base, seed, spread=0.02):
    """`base`, changed in place as a fine-tune would change it."""
    generator = torch.Generator().manual_seed(1000 + seed)
    with torch.no_grad():
        for parameter in base.parameters():
            parameter += spread * torch.randn(parameter.shape, generator=generator)
    return base


def save(built, path, with_tokenizer=None, **settings):
    built.save_pretrained(path, **settings)
    (with_tokenizer or tokenizer()).save_pretrained(path)
    return path


def weights(folder):
    """A folder's tensors, as the safetensors library reads them."""
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def logits(built):
    """The logits of a model, or of the folder that holds one, on fixed tokens."""
    if not isinstance(built, torch.nn.Module):
        built = transformers.AutoModelForCausalLM.from_pretrained(built, dtype=torch.float32)
    with torch.no_grad():
        return built.eval()(torch.arange(3, 300, 13)[None]).logits
