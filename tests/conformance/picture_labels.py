"""Usage: picture_labels.py MODEL

Writes pictures/red.png, and prints the probability that the model's answer about it starts with each label.
"""

import json
import sys
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

picture = Image.new("RGB", (64, 64), "red")
Path("pictures").mkdir()
picture.save("pictures/red.png")

processor = AutoProcessor.from_pretrained(sys.argv[1], do_image_splitting=False)
model = AutoModelForImageTextToText.from_pretrained(sys.argv[1], dtype=torch.float32)
content = [{"type": "image", "image": picture}, {"type": "text", "text": "What colour is this?"}]
inputs = processor.apply_chat_template(
    [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
prompt = inputs["input_ids"][0].tolist()


def probability(label):
    tokens = processor.tokenizer.encode(label, add_special_tokens=False)
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + tokens]), pixel_values=inputs["pixel_values"]).logits[0]
    steps = logits[len(prompt) - 1 :].softmax(-1)
    return torch.stack([steps[at, token] for at, token in enumerate(tokens)]).prod().item()


print(json.dumps({label: probability(label) for label in (" Red", " Light blue", " Turquoise")}))
