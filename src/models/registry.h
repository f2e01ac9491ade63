/* The families: config.json's model_type, GGUF's general.architecture, and the function that builds
 * the plan. One that GGUF has no name for is converted to the nearest architecture above it. */
#pragma once

#define FAMILIES(FAMILY)                                              \
    FAMILY("llama", "llama", llama_build)                             \
    FAMILY("mistral", NULL, mistral_build)                            \
    FAMILY("mixtral", NULL, mixtral_build)                            \
    FAMILY("ministral3", "mistral3", ministral3_build)                \
    FAMILY("mistral3", NULL, mistral3_build)                          \
    FAMILY("smollm3", "smollm3", smollm3_build)                       \
    FAMILY("granite", "granite", granite_build)                       \
    FAMILY("granitemoe", "granitemoe", granite_moe_build)             \
    FAMILY("granitemoeshared", NULL, granite_moe_build)               \
    FAMILY("granitemoehybrid", "granitehybrid", granite_hybrid_build) \
    FAMILY("nemotron_h", "nemotron_h", nemotron_h_build)              \
    FAMILY("nemotron_h", "nemotron_h_moe", nemotron_h_build)          \
    FAMILY("lfm2", "lfm2", lfm2_build)                                \
    FAMILY("lfm2_moe", "lfm2moe", lfm2_moe_build)                     \
    FAMILY("qwen2", "qwen2", qwen2_build)                             \
    FAMILY("qwen2_5_vl", "qwen2vl", qwen2_vl_build)                   \
    FAMILY("qwen2_vl", NULL, qwen2_vl_build)                          \
    FAMILY("qwen3", "qwen3", qwen3_build)                             \
    FAMILY("qwen3_moe", "qwen3moe", qwen3_moe_build)                  \
    FAMILY("qwen3_vl", "qwen3vl", qwen3_vl_build)                     \
    FAMILY("qwen3_vl_moe", "qwen3vlmoe", qwen3_vl_moe_build)          \
    FAMILY("qwen3_next", "qwen3next", qwen3_next_build)               \
    FAMILY("qwen3_5", "qwen35", qwen3_5_build)                        \
    FAMILY("qwen3_5_moe", "qwen35moe", qwen3_5_moe_build)             \
    FAMILY("qwen4_exp", "qwen4exp", qwen4_exp_build)                  \
    FAMILY("gemma", "gemma", gemma_build)                             \
    FAMILY("gemma2", "gemma2", gemma2_build)                          \
    FAMILY("gemma3", "gemma3", gemma3_build)                          \
    FAMILY("gemma3", "gemma-embedding", gemma3_build)                 \
    FAMILY("gemma4", "gemma4", gemma4_build)                          \
    FAMILY("gemma4_unified", NULL, gemma4_unified_build)              \
    FAMILY("muse_glimmer", "muse-glimmer", muse_glimmer_build)        \
    FAMILY("deepseek_v3", "deepseek2", deepseek_v3_build)             \
    FAMILY("deepseek_v2", NULL, deepseek_v2_build)                    \
    FAMILY("kimi_k2", NULL, deepseek_v3_build)                        \
    FAMILY("kimi_k25", NULL, deepseek_v3_build)                       \
    FAMILY("glm4_moe_lite", NULL, glm4_moe_lite_build)                \
    FAMILY("glm4_moe", "glm4moe", glm4_moe_build)                     \
    FAMILY("gpt_oss", "gpt-oss", gpt_oss_build)                       \
    FAMILY("phi3", "phi3", phi3_build)                                \
    FAMILY("bert", "bert", bert_build)                                \
    FAMILY("roberta", NULL, roberta_build)                            \
    FAMILY("xlm-roberta", NULL, roberta_build)                        \
    FAMILY("mpnet", "mpnet", mpnet_build)                             \
    FAMILY("nomic_bert", "nomic-bert", nomic_bert_build)              \
    FAMILY("modernbert", "modern-bert", modernbert_build)
