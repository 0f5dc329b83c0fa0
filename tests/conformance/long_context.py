"""Writes a tiny model of random weights that holds a coding agent's prompt: `long_context.py CHAT_MODEL TEMPLATE FOLDER`."""

import sys
from pathlib import Path

import torch
import transformers

source, template, folder = sys.argv[1:]
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(source)
tokenizer.chat_template = Path(template).read_text()
config = transformers.LlamaConfig(
    vocab_size=len(tokenizer),
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=30_720,
    bos_token_id=tokenizer.bos_token_id,
    eos_token_id=tokenizer.eos_token_id,
)
transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
tokenizer.save_pretrained(folder)
