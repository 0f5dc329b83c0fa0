//! The architectures that each build of llama.cpp knows.

/// A build, and the names that it knows beyond those of the one before. They are from each build's `LLM_ARCH_NAMES`.
const KNOWN: [(u32, &str); 3] = [
    (
        DECEMBER_2025,
        "afmoe apertus arcee arctic arwkv7 baichuan bailingmoe bailingmoe2 bert bitnet bloom \
         chameleon chatglm codeshell cogvlm cohere2 command-r dbrx deci deepseek deepseek2 \
         dots1 dream ernie4_5 ernie4_5-moe exaone exaone4 falcon falcon-h1 gemma \
         gemma-embedding gemma2 gemma3 gemma3n glm4 glm4moe gpt-oss gpt2 gptj gptneox \
         granite granitehybrid granitemoe grok grovemoe hunyuan-dense hunyuan-moe internlm2 \
         jais jamba jina-bert-v2 jina-bert-v3 lfm2 lfm2moe llada llada-moe llama llama4 \
         mamba mamba2 minicpm minicpm3 minimax-m2 mistral3 mpt nemotron nemotron_h \
         nemotron_h_moe neo-bert nomic-bert nomic-bert-moe olmo olmo2 olmoe openelm orion \
         pangu-embedded phi2 phi3 phimoe plamo plamo2 plm qwen qwen2 qwen2moe qwen2vl qwen3 \
         qwen3moe qwen3next qwen3vl qwen3vlmoe refact rnd1 rwkv6 rwkv6qwen2 rwkv7 seed_oss \
         smallthinker smollm3 stablelm starcoder starcoder2 t5 t5encoder wavtokenizer-dec \
         xverse",
    ),
    (
        9222,
        "deepseek2-ocr eurobert exaone-moe gemma4 glm-dsa hunyuan_vl jais2 kimi-linear llama-embed \
         maincoder mellum mimo2 mistral4 modern-bert paddleocr plamo3 qwen35 qwen35moe \
         step35",
    ),
    (
        12_651,
        "bailingmoe3 beam clef clover_moe cohere2moe deepseek32 deepseek4 deepseek41 domynedge \
         dots3note flint gemma-embedding2 glm5-next granite_swa graniteswitch hrm_text hy_v3 \
         hy_v4 inkling2 inkling2_loop k2-horizon kimi-k3 kimi-k31 kokoro kolibri1 laguna \
         lfm3 limite maion-coder maple metis16 minimax-01 minimax-m3 mistral-large4 moshi \
         muse-glimmer muse-spark nanbeige pockettts qwen3tts qwen4exp ricursive sensenova_u1 \
         spark2_5 talkie tiny-voca vllm-decision2 xing4_0 zaya1 zonos3",
    ),
];

/// No later than the one in Ollama's releases before 0.30.
pub(in crate::engine) const DECEMBER_2025: u32 = 7400;

/// False only if a build at least as late is on record, and lacks the architecture.
pub(in crate::engine) fn may_know(build: u32, architecture: &str) -> bool {
    for (recorded, names) in KNOWN {
        if names.split(' ').any(|name| name == architecture) {
            return true;
        }
        if recorded >= build {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_build_is_refused_only_what_it_is_known_to_lack() {
        let builds = [6000, 8000, 9222, 12_464, 13_000];
        let known = |name| builds.map(|build| may_know(build, name));
        assert_eq!(known("llama"), [true; 5]);
        assert_eq!(known("gemma4"), [false, true, true, true, true]);
        assert_eq!(known("deepseek4"), [false, false, false, true, true]);
        assert_eq!(known("of-next-year"), [false, false, false, false, true]);
    }
}
