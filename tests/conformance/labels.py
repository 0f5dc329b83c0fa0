"""Usage: labels.py MODEL_FOLDER. Prints labels.json: each label's probability by Transformers, in 32 bits."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = [
    "Is the sea salty? Answer Yes or No.",
    "How was the film? Answer with Very good, Very bad or Very. The film was a joy.",
    "Réponds en un mot : quelle est la couleur du ciel ? 空は何色ですか。",
]
# Likely ones, unlikely ones, some of several tokens, some that begin like others, and one that splits a character.
LABELS = ["Yes", "No", "Very", "Very good", "Very good indeed", "Very bad", "Yes, it is", "xylophone", "👍", "青"]

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
spellings = [tokenizer(label, add_special_tokens=False).input_ids for label in LABELS]


def of_start(prompt, tokens):
    with torch.no_grad():
        steps = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 :].double().softmax(-1)
    return torch.stack([steps[position, token] for position, token in enumerate(tokens)]).prod().item()


def probability(prompt, tokens):
    longer = [other for other in spellings if other != tokens and other[: len(tokens)] == tokens]
    return of_start(prompt, tokens) - sum(probability(prompt, other) for other in longer)


rows = []
for text in PROMPTS:
    chat = [{"role": "user", "content": text}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    rows.append({"text": text, "labels": {name: probability(prompt, tokens) for name, tokens in zip(LABELS, spellings)}})
print(json.dumps(rows, indent=1, ensure_ascii=False))
