"""The models that are compared with Transformers, and the texts that they are given.

A case is a folder of the test bed with some of its files changed. In `files`, a dictionary is merged into that JSON
file, a string replaces the file, and None removes it. `refused` holds words of the error that llmjob must give before
it queues anything: for every engine under "all", or for llama.cpp and Ollama under "gguf".
"""

import json

TEXTS = [
    "Crème brûlée in Zürich",
    "Cre\u0300me bru\u0302le\u0301e",
    "사람",
    "소리",
    "Apple met the US team; us, too.",
    "It’s “quoted” — and $5+tax <b>…",
    "Москва — столица России",
    "你好，世界。こんにちは",
    "مرحبا بالعالم नमस्ते ΟΔΟΣ",
    "I 💙 [MASK] x\u200by",
]
PROMPTS = ["The capital of France is", "IT'S 2024, and f(x) => 3.14159;\n\n\tso", " ".join(TEXTS[:4] + TEXTS[5:9])]
CHATS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Cre\u0300me? 사람"},
        {"role": "assistant", "content": "Yes"},
        {"role": "user", "content": "Name a colour."},
    ],
]

GGUF = ["llamacpp", "ollama"]
ALL = [*GGUF, "vllm"]
LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_2 = LLAMA_3.replace(r"\p{N}{1,3}", r"\p{N}")
FULL_STOP = 30

# It has the default text and the date of Llama 3.1's.
TEMPLATE = """\
{%- if not date_string is defined %}
    {%- set date_string = "26 Jul 2024" %}
{%- endif %}
{%- if messages[0].role != 'system' %}
    {{- bos_token + 'system\\nYou are a terse geographer. Today is ' + date_string + '.' + eos_token + '\\n' }}
{%- endif %}
{%- for message in messages %}
    {{- bos_token + message.role + '\\n' + message.content.strip() + eos_token + '\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- bos_token + 'assistant\\n' }}
{%- endif %}"""


def starts_with(token, number):
    first, text = {"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }


def splitting(pattern, **model):
    """The files of a tokenizer that Transformers takes as it is."""
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    return {
        "tokenizer.json": {"pre_tokenizer": {"pretokenizers": [split, to_bytes]}, "model": model},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
    }


def pooling(mode):
    """As Sentence Transformers saves it from version 5.4 on."""
    kinds = [
        ("", "base.modules.transformer.Transformer"),
        ("1_Pooling", "sentence_transformer.modules.pooling.Pooling"),
        ("2_Normalize", "sentence_transformer.modules.normalize.Normalize"),
    ]
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.{kind}"}
        for number, (path, kind) in enumerate(kinds)
    ]
    return {
        "modules.json": json.dumps(modules),
        "1_Pooling/config.json": json.dumps({"embedding_dimension": 384, "pooling_mode": mode, "include_prompt": True}),
    }


def case(name, base, files=None, engines=GGUF, **more):
    return {"name": name, "base": base, "files": files or {}, "engines": engines, **more}


def refusal(name, base, files, **refused):
    return case(name, base, files, engines=[], refused=refused)


PROMPTED = {"config_sentence_transformers.json": {"prompts": {"query": "Query: "}, "default_prompt_name": "query"}}
DENSE = {"idx": 2, "name": "2", "path": "2_Dense", "type": "sentence_transformers.models.Dense"}

# What CI compares, with the values in sample.json.
SAMPLE = [
    case(
        "tuned",
        "chat",
        {
            "generation_config.json": {"do_sample": True, "top_k": 1, "eos_token_id": [2, FULL_STOP]},
            "tokenizer.json": {"post_processor": starts_with("<|endoftext|>", 0), "normalizer": {"type": "NFC"}},
            "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
            "chat_template.jinja": TEMPLATE,
            "adapter_model.safetensors": "left over from a merge",
            "optimizer.safetensors": "no part of the model",
        },
        engines=ALL,
    ),
    case("published-encoder", "embed", gguf="embed.gguf"),
    case(
        "cased-encoder",
        "embed",
        {"tokenizer_config.json": {"do_lower_case": False}, **pooling("cls"), **PROMPTED},
        engines=ALL,
    ),
    refusal("no-tokenizer", "chat", {"tokenizer.json": None}, all="has no tokenizer"),
    refusal("beams", "chat", {"generation_config.json": {"num_beams": 4}}, all="`num_beams`"),
    refusal("banned", "chat", {"generation_config.json": {"suppress_tokens": [7]}}, all="`suppress_tokens`"),
    refusal("damaged", "chat", {"generation_config.json": '{"top_k": 1,'}, all="generation_config.json"),
    refusal("many-stops", "chat", {"generation_config.json": {"eos_token_id": [2, 3, 4, 5]}}, gguf="end an answer"),
    refusal("quantized", "chat", {"config.json": {"quantization_config": {"bits": 4}}}, gguf="`quantization_config`"),
    refusal("lowered", "chat", {"tokenizer.json": {"normalizer": {"type": "Lowercase"}}}, gguf="normalizer"),
    refusal("odd-split", "chat", splitting(r"\w+|\W"), gguf="pre-tokenizer"),
    refusal("spaced", "chat", {"tokenizer_config.json": {"add_prefix_space": True}}, gguf="spaces"),
    refusal("new-token", "chat", {"tokenizer_config.json": {"additional_special_tokens": ["<x>"]}}, gguf='"<x>"'),
    refusal("split-tokens", "chat", {"tokenizer_config.json": {"split_special_tokens": True}}, gguf="would lose"),
    refusal("max-pooling", "embed", pooling("max"), all="`pooling_mode`"),
    refusal("cut-vectors", "embed", {"config_sentence_transformers.json": {"truncate_dim": 64}}, all="`truncate_dim`"),
    refusal(
        "pickled-dense",
        "embed",
        {
            "modules.json": json.dumps([*json.loads(pooling("mean")["modules.json"])[:2], DENSE]),
            "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh"},
            "2_Dense/pytorch_model.bin": "a pickle",
        },
        all="pickled",
    ),
]

OTHERS = [
    case("stock", "chat"),
    case("published", "chat", gguf="chat.gguf", is_quantized=True),
    case(
        "greedy",
        "chat",
        {"generation_config.json": {"do_sample": False, "repetition_penalty": 1.5, "max_new_tokens": 5}},
        engines=ALL,
    ),
    case("stock-encoder", "embed"),
    case("last-token", "embed", {**pooling("lasttoken"), "tokenizer_config.json": {"strip_accents": False}}),
    case(
        "lowered-encoder",
        "embed",
        {"tokenizer_config.json": {"do_lower_case": False}, "sentence_bert_config.json": {"do_lower_case": True}},
    ),
    case("plain-encoder", "embed", {"modules.json": None, "1_Pooling/config.json": None}, engines=ALL, is_scaled=True),
    case(
        "unscaled",
        "embed",
        {
            "modules.json": json.dumps(json.loads(pooling("mean")["modules.json"])[:2]),
            "config_sentence_transformers.json": {"similarity_fn_name": "dot"},
        },
        engines=["llamacpp"],
        refused={"ollama": "lengths"},
    ),
]
