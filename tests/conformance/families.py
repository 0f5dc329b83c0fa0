"""Tiny models of random weights, for each architecture that llmjob converts, with every key of its configuration varied."""

import dataclasses
import io
import json
import shutil
from pathlib import Path

import sentencepiece
import torch
import transformers
from cases import LLAMA_3, PROMPTS, QWEN_2, case, refusal, splitting

# These are for training, or are set by `generation_config.json` too.
INERT = {
    "attention_dropout",
    "attention_probs_dropout_prob",
    "bos_token_id",
    "classifier_dropout",
    "embd_pdrop",
    "eos_token_id",
    "hidden_dropout_prob",
    "initializer_range",
    "pad_token_id",
    "pretraining_tp",
    "resid_pdrop",
    "use_cache",
}
SIZES = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
}
DECODER = {**SIZES, "num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "rope_theta": 300.0}}
RMS = {**DECODER, "rms_norm_eps": 0.01}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA_3_ROPE = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 3.0}
DYNAMIC = {"rope_parameters": {**LINEAR, "rope_type": "dynamic"}}

# For each: its settings, none of them Transformers' default; others that must be served too; and those to be refused.
FAMILIES = {
    "LlamaForCausalLM": (
        {**RMS, "tie_word_embeddings": False},
        [
            {"head_dim": 64, "tie_word_embeddings": True},
            *({"rope_parameters": r} for r in (LINEAR, YARN, LLAMA_3_ROPE)),
        ],
        [{"hidden_act": "gelu"}, {"attention_bias": True}, {"mlp_bias": True}, DYNAMIC],
    ),
    "Qwen2ForCausalLM": (
        {**RMS, "tie_word_embeddings": True},
        [{"rope_parameters": YARN, "tie_word_embeddings": False}, {"rope_parameters": LINEAR}],
        [
            {"hidden_act": "gelu"},
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0},
            {"layer_types": ["sliding_attention", "full_attention"]},
            {"rope_parameters": {**YARN, "beta_fast": 4.0}},
        ],
    ),
    "GemmaForCausalLM": (
        {**RMS, "head_dim": 64},
        [],
        [
            {"hidden_act": "silu"},
            {"tie_word_embeddings": False},
            {"attention_bias": True},
            {"use_bidirectional_attention": True},
        ],
    ),
    "Gemma2ForCausalLM": (
        {
            **RMS,
            "head_dim": 64,
            "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
            "query_pre_attn_scalar": 64,
            "sliding_window": 8,
            "final_logit_softcapping": 9.0,
            "attn_logit_softcapping": 3.0,
        },
        [],
        [
            {"hidden_activation": "silu"},
            {"tie_word_embeddings": False},
            {"attention_bias": True},
            {"use_bidirectional_attention": True},
            {"query_pre_attn_scalar": 16},
            {"rope_parameters": DECODER["rope_parameters"]},
            {"attn_logit_softcapping": None},
            {"layer_types": ["full_attention", "sliding_attention"]},
        ],
    ),
    "Phi3ForCausalLM": (
        {**RMS, "tie_word_embeddings": False, "original_max_position_embeddings": 512},
        [],
        [
            {"hidden_act": "gelu"},
            {"sliding_window": 8},
            {"rope_parameters": {**DECODER["rope_parameters"], "partial_rotary_factor": 0.5}},
        ],
    ),
    "CohereForCausalLM": (
        {**DECODER, "layer_norm_eps": 0.01, "logit_scale": 0.5},
        [],
        [{"hidden_act": "gelu"}, {"tie_word_embeddings": False}, {"attention_bias": True}, {"use_qk_norm": True}],
    ),
    "BertModel": (
        {**SIZES, "vocab_size": 30522, "layer_norm_eps": 0.01, "tie_word_embeddings": False},
        [],
        [{"hidden_act": "relu"}, {"type_vocab_size": 1}, {"is_decoder": True}, {"add_cross_attention": True}],
    ),
}


def check_every_key_is_varied(architecture, variations):
    """A key that a later Transformers adds stops the suite, until someone has decided what becomes of it."""
    config_class = getattr(transformers, architecture).config_class
    keys = {field.name for field in dataclasses.fields(config_class)}
    keys -= {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    unknown = keys - INERT - {key for variation in variations for key in variation}
    assert not unknown, f"{architecture} has keys that no case varies: {unknown}"


def save_model(architecture, settings, folder, shard_size="1GB", unlikely_tokens=()):
    model_class = getattr(transformers, architecture)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**json.loads(json.dumps(settings)), **tokens))
    # With weights as small as a new model's, no setting would show.
    for name, weights in model.named_parameters():
        is_scale = "norm" in name.lower() and name.endswith("weight") and "Gemma" not in architecture
        weights.data.normal_(1.0 if is_scale else 0.0, 0.15)
    for token in unlikely_tokens:
        model.get_output_embeddings().weight.data[token] = 0
    model.save_pretrained(folder, max_shard_size=shard_size)


def copy_tokenizer(source, folder):
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(source / name, folder)


def save_sentencepiece(tokenizer_class, folder):
    """A small vocabulary, trained as Llama 2's and Gemma's were."""
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*Path(json.__file__).read_text().splitlines(), *PROMPTS]),
        model_writer=trained,
        model_type="bpe",
        vocab_size=900,
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        add_dummy_prefix=tokenizer_class is transformers.LlamaTokenizer,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    special = {
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "pad_token": "<unk>",
        "mask_token": "<unk>",
    }
    tokenizer = tokenizer_class.from_pretrained(folder, add_bos_token=True, **special)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    turn = "<turn>{{ m.role }}: {{ m.content }}{{ eos_token }}"
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}" + turn + "{% endfor %}"
    tokenizer.save_pretrained(folder)


def cases(models, work):
    for architecture, (settings, served, refused) in FAMILIES.items():
        check_every_key_is_varied(architecture, [settings, *served, *refused])
        short = architecture.removesuffix("ForCausalLM").lower()
        for number, variation in enumerate([{}, *served]):
            folder = work / f"{short}-{number}"
            save_model(architecture, {**settings, **variation}, folder)
            copy_tokenizer(models / ("embed" if architecture == "BertModel" else "chat"), folder)
            # Transformers would give some architectures a tokenizer of their own kind.
            files = {} if architecture == "BertModel" else splitting(QWEN_2)
            if architecture == "Qwen2ForCausalLM":
                files["tokenizer.json"]["normalizer"] = {"type": "NFC"}
            yield case(folder.name, str(folder), files, is_scaled=True)
        for number, variation in enumerate(refused):
            yield refusal(
                f"{short}-refused-{number}", str(work / f"{short}-0"), {"config.json": variation}, gguf="would lose"
            )

    llama = str(work / "llama-0")
    yield case("llama-3-split", llama, splitting(LLAMA_3, ignore_merges=True))
    yield case("dbrx-split", llama, splitting(LLAMA_3))
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    yield case("gpt-2-split", llama, {"tokenizer.json": {"pre_tokenizer": {"pretokenizers": [byte_level]}}})
    old_keys = {"rope_parameters": None, "rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}}
    yield case("old-keys", llama, {"config.json": old_keys})

    sharded = work / "sharded"
    save_model("LlamaForCausalLM", FAMILIES["LlamaForCausalLM"][0], sharded, shard_size="30MB")
    copy_tokenizer(models / "chat", sharded)
    yield case("sharded", str(sharded), {"model-00001-of-00009.safetensors": "from an earlier save"})

    for architecture, tokenizer_class in [
        ("LlamaForCausalLM", transformers.LlamaTokenizer),
        ("GemmaForCausalLM", transformers.GemmaTokenizer),
    ]:
        folder = work / f"pieces-{tokenizer_class.__name__.lower()}"
        folder.mkdir(exist_ok=True)
        save_sentencepiece(tokenizer_class, folder)
        # llama.cpp fails a chat whose answer is not UTF-8, and random weights would write stray bytes.
        bytes_beyond_ascii = range(3 + 0x80, 3 + 0x100)
        save_model(architecture, {**FAMILIES[architecture][0], "vocab_size": 904}, folder, unlikely_tokens=bytes_beyond_ascii)
        yield case(folder.name, str(folder))
