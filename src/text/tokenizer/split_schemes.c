#include "text/tokenizer/split_schemes.h"

#include <string.h>

#include "base/common.h"
#include "base/error.h"

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define WORD_OPENER "[^\\r\\n\\p{L}\\p{N}]?"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define WORDS_PATTERN(digits) \
    CONTRACTION "|" WORD_OPENER "\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES
#define CASED_WORDS_PATTERN(ending, digits)                                                      \
    WORD_OPENER UPPER "*" LOWER "+" ending "|" WORD_OPENER UPPER "+" LOWER "*" ending "|" digits \
                      "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES
#define QWEN35_PATTERN          \
    CONTRACTION "|" WORD_OPENER \
                "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES
#define DEEPSEEK_V3_PATTERN                                                  \
    "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+|" \
    " ?[\\p{P}\\p{S}]+[\\r\\n]*|" SPACES
#define DEEPSEEK_V3_CJK "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+"
#define DEEPSEEK_CODER_CJK "[\\x{800}-\\x{9FA5}\\x{AC00}-\\x{D7FF}]+"
/* PCRE2 cannot intersect classes, so these letters are said by what they lack. */
#define NO_LETTER "\\p{N}\\p{P}\\p{S}\\p{Z}\\p{C}"
#define DEEPSEEK_V2_WORD                                                          \
    "\\s?[^" NO_LETTER                                                            \
    "\\p{Lm}\\p{Lo}\\p{M}\\x{560}-\\x{588}\\x{10C7}-\\x{10FF}\\x{1C80}-\\x{1C88}" \
    "\\x{2D00}-\\x{2D2D}\\x{A790}-\\x{AB68}\\x{10570}-\\x{105BC}\\x{16E40}-\\x{1DF1E}]+"
#define DEEPSEEK_V2_SIGNS \
    "\\s?[!-/:-~\\x{FF01}-\\x{FF0F}\\x{FF1A}-\\x{FF5E}\\x{2018}-\\x{201F}\\x{3000}-\\x{3002}]+"
/* The script, spelled out: PCRE2's \p{Han} also takes the punctuation that goes with it. */
#define HAN                                                                                     \
    "\\x{2E80}-\\x{2FD5}\\x{3005}\\x{3007}\\x{3021}-\\x{3029}\\x{3038}-\\x{303B}\\x{3400}-\\x{" \
    "4DBF}"                                                                                     \
    "\\x{4E00}-\\x{9FFF}\\x{F900}-\\x{FAD9}\\x{20000}-\\x{323AF}"
#define KIMI_UPPER "[^\\p{Ll}" NO_LETTER HAN "]"
#define KIMI_LOWER "[^\\p{Lu}\\p{Lt}" NO_LETTER HAN "]"
#define KIMI_PATTERN                                                    \
    "[" HAN "]+|" WORD_OPENER KIMI_UPPER "*" KIMI_LOWER "+" CONTRACTION \
    "?|" WORD_OPENER KIMI_UPPER "+" KIMI_LOWER "*" CONTRACTION          \
    "?|\\p{N}{1,3}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES

const split_scheme SPLIT_SCHEMES[] = {
    {" gpt-2 phi-2 jais exaone4 mellum gigachat a.x-4.0 trillion granite-docling roberta-bpe ",
     0,
     {GPT2_PATTERN}},
    {" mpt olmo modern-bert ", USES_NFC, {GPT2_PATTERN}},
    {" smollm starcoder refact codeshell minerva-7b ", 0, {"\\p{N}", GPT2_PATTERN}},
    {" qwen2 deepseek-r1-qwen kormo f2llmv2 ", USES_NFC, {WORDS_PATTERN("\\p{N}")}},
    {" stablelm2 megrez hunyuan ", 0, {WORDS_PATTERN("\\p{N}")}},
    {" qwen35 ", USES_NFC, {QWEN35_PATTERN}},
    /* Of two that are alike, the later is written. */
    {" glm4 glm5 ", IGNORES_MERGES, {WORDS_PATTERN("\\p{N}{1,3}")}},
    {" llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 ",
     IGNORES_MERGES | ADDS_BOS,
     {WORDS_PATTERN("\\p{N}{1,3}")}},
    {" dbrx smaug-bpe chatglm-bpe ", 0, {WORDS_PATTERN("\\p{N}{1,3}")}},
    {" kimi-k2 ", IGNORES_MERGES, {KIMI_PATTERN}},
    {" deepseek-llm ",
     0,
     {"[\\r\\n]", (DEEPSEEK_V2_WORD), DEEPSEEK_V2_SIGNS, "\\s+$", DEEPSEEK_CODER_CJK, "\\p{N}+"}},
    {" tekken pixtral ", IGNORES_MERGES | ADDS_BOS, {CASED_WORDS_PATTERN("", "\\p{N}")}},
    {" gpt-4o llama4 kanana2 ", 0, {CASED_WORDS_PATTERN(CONTRACTION "?", "\\p{N}{1,3}")}},
    {" deepseek-v3 hunyuan-dense ", 0, {"\\p{N}{1,3}", DEEPSEEK_V3_CJK, DEEPSEEK_V3_PATTERN}},
    {" deepseek-coder ",
     0,
     {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", DEEPSEEK_CODER_CJK, "\\p{N}"}},
    {" falcon ", 0, {"[\\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9]{3}"}},
    {" default ", 0, {"[\\p{P}$+<=>^~|]+", GPT2_PATTERN, "\\p{N}+", "[0-9]{3}"}},
};
const size_t SPLIT_SCHEME_COUNT = COUNT_OF(SPLIT_SCHEMES);

const split_scheme *split_scheme_find(const char *name) {
    size_t length = strlen(name);
    for (size_t i = 0; i < COUNT_OF(SPLIT_SCHEMES); i++)
        for (const char *at = SPLIT_SCHEMES[i].names + 1; *at; at += strcspn(at, " ") + 1)
            if (strcspn(at, " ") == length && memcmp(at, name, length) == 0)
                return &SPLIT_SCHEMES[i];
    return NULL;
}

lathe_status split_scheme_add_steps(const split_scheme *scheme, text_steps *steps,
                                    lathe_error *error) {
    for (int i = 0; i < MAX_PATTERNS && scheme->patterns[i]; i++)
        TRY(text_steps_add_split(steps, scheme->patterns[i], SPLIT_ISOLATED, error));
    return LATHE_OK;
}
