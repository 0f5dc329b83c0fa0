//! Fields beyond an API's own that some engine, or Transformers, acts on. An engine that lacks one refuses it, since
//! whoever sent it expects it to work. Each is listed with the values that ask for nothing.

use super::known::{Field, field};

const ZERO: &[&str] = &["0"];
const ONE: &[&str] = &["1"];
const OFF: &[&str] = &["0", "-1"];

/// From `tools/server/server-task.cpp`.
pub(crate) const LLAMA_CPP: &[Field] = &[
    field("n_predict").unless(&["-1"]).instead("max_tokens"),
    field("n_probs").unless(ZERO).instead("logprobs"),
    field("json_schema").instead("response_format"),
    field("grammar"),
    field("grammar_triggers"),
    field("samplers"),
    field("repeat_last_n").unless(&["64", "-1"]),
    field("top_n_sigma").unless(OFF),
    field("xtc_probability").unless(ZERO),
    field("dynatemp_range").unless(ZERO),
    field("dry_multiplier").unless(ZERO),
    field("mirostat").unless(ZERO),
    field("adaptive_target").unless(&["-1"]),
    field("min_keep").unless(&["0", "1"]),
    field("n_indent").unless(ZERO),
    field("t_max_predict_ms").unless(OFF),
    field("post_sampling_probs"),
    field("reasoning_format"),
    field("lora"),
    field("embd_normalize").unless(&["2"]),
];

/// From `protocol.py` in each folder of `vllm/entrypoints/`.
pub(crate) const VLLM: &[Field] = &[
    field("structured_outputs").instead("response_format"),
    field("guided_json").instead("response_format"),
    field("guided_choice").instead("response_format"),
    field("guided_regex").instead("response_format"),
    field("guided_grammar"),
    field("use_beam_search"),
    field("length_penalty").unless(ONE),
    field("stop_token_ids").instead("stop"),
    field("include_stop_str_in_output"),
    field("skip_special_tokens").on_by_default(),
    field("add_special_tokens").or_false(),
    field("truncate_prompt_tokens"),
    field("prompt_logprobs"),
    field("logprob_token_ids"),
    field("allowed_token_ids"),
    field("bad_words"),
    field("return_tokens_as_token_ids"),
    field("return_token_ids"),
    field("repetition_detection"),
    field("thinking_token_budget"),
    field("include_reasoning").on_by_default(),
    field("documents"),
    field("chat_template"),
    field("mm_processor_kwargs"),
    field("prompt_embeds"),
    field("watermarking"),
    field("vllm_xargs"),
    field("embed_dtype").unless(&[r#""float32""#]),
    field("use_activation").on_by_default(),
];

/// From Transformers' `GenerationConfig`, from Ollama's options, and from the other APIs.
pub(super) const ELSEWHERE: &[Field] = &[
    field("max_new_tokens").instead("max_tokens"),
    field("max_length").instead("max_tokens"),
    field("min_new_tokens").unless(ZERO).instead("min_tokens"),
    field("min_length").unless(ZERO).instead("min_tokens"),
    field("max_time"),
    field("stop_strings").instead("stop"),
    field("do_sample").on_by_default().instead("temperature"),
    field("num_return_sequences").unless(ONE).instead("n"),
    field("num_beams").unless(ONE),
    field("num_beam_groups").unless(ONE),
    field("diversity_penalty").unless(ZERO),
    field("penalty_alpha").unless(ZERO),
    field("dola_layers"),
    field("top_h"),
    field("epsilon_cutoff").unless(ZERO),
    field("eta_cutoff").unless(ZERO),
    field("no_repeat_ngram_size").unless(ZERO),
    field("encoder_repetition_penalty").unless(ONE),
    field("encoder_no_repeat_ngram_size").unless(ZERO),
    field("exponential_decay_length_penalty"),
    field("bad_words_ids").instead("logit_bias"),
    field("suppress_tokens").instead("logit_bias"),
    field("begin_suppress_tokens"),
    field("sequence_bias").instead("logit_bias"),
    field("force_words_ids"),
    field("constraints"),
    field("eos_token_id").instead("stop"),
    field("forced_bos_token_id"),
    field("forced_eos_token_id"),
    field("guidance_scale").unless(ONE),
    field("token_healing"),
    field("watermarking_config"),
    field("output_scores").instead("logprobs"),
    field("output_logits").instead("logprobs"),
    field("tfs_z").unless(ONE),
    field("top_a").unless(ZERO),
    field("num_predict").unless(&["-1"]).instead("max_tokens"),
    field("options"),
    field("format").instead("response_format"),
    field("think").or_false().instead("reasoning_effort"),
    field("thinking").instead("reasoning_effort"),
    field("reasoning").instead("reasoning_effort"),
    field("enable_thinking")
        .or_false()
        .instead("reasoning_effort"),
    field("max_output_tokens").instead("max_tokens"),
    field("stop_sequences").instead("stop"),
    field("system").instead("messages"),
    field("instructions").instead("messages"),
    field("images").instead("messages"),
    field("output_config").instead("response_format"),
    field("output_format").instead("response_format"),
];

/// Those among the above that bear on vectors.
pub(super) const FOR_EMBEDDINGS: [&str; 6] = [
    "embd_normalize",
    "embed_dtype",
    "use_activation",
    "truncate_prompt_tokens",
    "chat_template",
    "mm_processor_kwargs",
];

pub(crate) fn all() -> impl Iterator<Item = &'static Field> {
    [LLAMA_CPP, VLLM, ELSEWHERE].into_iter().flatten()
}
