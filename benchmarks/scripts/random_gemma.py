"""Write a Gemma 3 of 148M random weights, with the layers of the 270M and another's tokenizer."""

import sys

import torch
import transformers

donor, output = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(donor)
config = transformers.Gemma3TextConfig(
    vocab_size=len(tokenizer),
    hidden_size=640,
    intermediate_size=2048,
    num_hidden_layers=21,
    num_attention_heads=4,
    num_key_value_heads=1,
    head_dim=256,
    sliding_window=512,
    eos_token_id=tokenizer.eos_token_id,
)
torch.manual_seed(0)
transformers.Gemma3ForCausalLM(config).to(torch.bfloat16).save_pretrained(output)
tokenizer.save_pretrained(output)
