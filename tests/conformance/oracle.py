"""Writes what Transformers and Sentence Transformers make of each case, for tests/it/real_conformance.rs.

python oracle.py MODELS WORK            every case, to WORK/expected.json
python oracle.py MODELS WORK --sample   the cases that CI runs, to sample.json beside this file
"""

import json
import shutil
import sys
from pathlib import Path

import families
import peft
import torch
import transformers
from cases import ALL, CHATS, OTHERS, PROMPTS, SAMPLE, TEMPLATE, TEXTS, case
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules.dense import Dense

MAX_TOKENS = 10
# Where the two likeliest tokens are closer than this, rounding may decide between them, so the comparison ends there.
MIN_MARGIN = 0.25


def merge(into, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(into.get(key), dict):
            merge(into[key], value)
        else:
            into[key] = value
    return into


def build(one, models, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(models / one["base"], folder, copy_function=lambda source, link: Path(link).symlink_to(source))
    for name, change in one["files"].items():
        path = folder / name
        if isinstance(change, dict):
            change = json.dumps(merge(json.loads(path.read_text()) if path.exists() else {}, change))
        path.unlink(missing_ok=True)
        if change is not None:
            path.parent.mkdir(exist_ok=True)
            path.write_text(change)


def answer(model, tokenizer, tokens):
    """The greedy continuation, as far as it is certain, and the first token's distribution."""
    settings = model.generation_config
    output = model.generate(
        torch.tensor([tokens]),
        attention_mask=torch.ones(1, len(tokens)),
        do_sample=False,
        max_new_tokens=settings.max_new_tokens or MAX_TOKENS,
        output_scores=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    written = output.sequences[0, len(tokens) :].tolist()
    margins = [-scores[0].topk(2).values.diff().item() for scores in output.scores]
    is_whole_text = ["\ufffd" not in tokenizer.decode([token]) for token in written]
    certain = next(
        (at for at in range(len(written)) if margins[at] < MIN_MARGIN or not is_whole_text[at]), len(written)
    )

    stops = settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
    has_stopped = certain == len(written) and written[-1] in stops
    shown = written[: certain - has_stopped]
    logprobs = [round(value, 3) for value in output.logits[0][0].log_softmax(-1).topk(5).values.tolist()]
    return {
        "tokens": tokens,
        "text": tokenizer.decode(tokens + shown, skip_special_tokens=True).removeprefix(
            tokenizer.decode(tokens, skip_special_tokens=True)
        ),
        "length": certain,
        "has_stopped": has_stopped,
        "has_own_limit": certain == settings.max_new_tokens,
        # Engines give no probabilities for a token that is only part of a character.
        "logprobs": logprobs if is_whole_text[0] and written[0] not in stops else None,
    }


def of_generator(folder, adapter=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter or folder)
    # Only this attention applies every setting: the default one skips Gemma 2's cap on its scores.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    if adapter:
        model.load_adapter(adapter)

    def of_chat(messages):
        tokens = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        return {"messages": messages, **answer(model, tokenizer, tokens)}

    settings = model.generation_config
    return {
        "is_greedy": settings.top_k == 1 or settings.do_sample is False,
        "prompts": [{"prompt": text, **answer(model, tokenizer, tokenizer.encode(text))} for text in PROMPTS],
        "chats": [of_chat(messages) for messages in CHATS],
    }


def of_encoder(folder):
    model = SentenceTransformer(str(folder), device="cpu")
    vectors = model.encode(TEXTS).tolist()
    return {"texts": TEXTS, "vectors": [[round(value, 3) for value in vector] for vector in vectors]}


def saved_cases(models, work):
    """Those that are saved by the libraries themselves."""
    encoder = SentenceTransformer(str(models / "embed"), device="cpu")
    encoder.save(str(work / "saved-encoder"))
    yield case("saved-encoder", str(work / "saved-encoder"))

    torch.manual_seed(0)
    dense = SentenceTransformer(modules=[encoder[0], encoder[1], Dense(384, 96), encoder[2]], device="cpu")
    dense.save(str(work / "dense"))
    yield case("dense", str(work / "dense"), engines=["vllm"], refused={"gguf": "layers after its pooling"})

    model = transformers.AutoModelForCausalLM.from_pretrained(models / "chat")
    tuned = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["v_proj"], init_lora_weights=False))
    for name, weights in tuned.named_parameters():
        if "lora_B" in name:
            weights.data *= 0.3
    tuned.save_pretrained(work / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(models / "chat")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(work / "adapter")
    yield case("adapted", "chat", engines=ALL[-1:], adapter=str(work / "adapter"))


def main(models, work, is_sample):
    work.mkdir(parents=True, exist_ok=True)
    cases = SAMPLE if is_sample else [*SAMPLE, *OTHERS, *saved_cases(models, work), *families.cases(models, work)]
    for one in cases:
        if one["engines"]:
            folder = work / "case"
            build(one, models, folder)
            is_encoder = "bert" in json.loads((folder / "config.json").read_text())["model_type"]
            one.update(of_encoder(folder) if is_encoder else of_generator(folder, one.get("adapter")))

    lines = ",\n".join(json.dumps(one, separators=(",", ":")) for one in cases)
    path = Path(__file__).with_name("sample.json") if is_sample else work / "expected.json"
    path.write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), "--sample" in sys.argv)
