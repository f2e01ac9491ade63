/* One byte that picks a style, a schema, pattern or grammar, a form feed, and tokens to aim for. */
#include <string.h>

#include "base/common.h"
#include "support/fuzz.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

enum { MOST_TOKENS = 48, CACHE_BYTES = 1 << 20 };

/* After these come a pattern and a grammar. */
static const grammar_style STYLES[] = {
    {0},
    {.is_arguments = true},
    {.is_arguments = true, .quote = "<|\"|>"},
    {.is_arguments = true, .before_key = "<k=", .after_key = ">\n", .after_value = "\n</k>"},
};

static lathe_tokenizer *tokenizer;
static grammar_cache *cache;

/* No mask is empty or differs from its plain twin's, and a reply that ends is what was asked. */
static void follow(grammar *compiled, fuzz_input aims, bool is_json) {
    grammar_matcher *matcher = grammar_matcher_create(compiled, false);
    REQUIRE(matcher);
    buffer text = {0};
    lathe_error error;
    for (int i = 0; i < MOST_TOKENS; i++) {
        uint32_t mask[FUZZ_MASK_WORDS], plain[FUZZ_MASK_WORDS];
        if (!fuzz_succeeded(grammar_matcher_mask(matcher, mask, &error), &error)) break;
        if (!aims.size) {
            if (grammar_matcher_mask_plain(matcher, plain, &error) == LATHE_OK)
                REQUIRE(memcmp(mask, plain, sizeof mask) == 0);
            break;
        }
        if (!fuzz_succeeded(grammar_matcher_drop_fragments(matcher, mask, &error), &error)) break;
        uint8_t aim = fuzz_take_byte(&aims);
        lathe_token token = fuzz_allowed_token(mask, aim >= 0xf8 ? aim + 28 : aim);
        REQUIRE(grammar_matcher_accept(matcher, token));
        size_t length;
        const char *bytes = lathe_token_bytes(tokenizer, token, &length);
        if (!tokenizer_is_stop(tokenizer, token)) buffer_append(&text, bytes, length);
    }
    if (grammar_matcher_may_end(matcher)) {
        REQUIRE(fuzz_is_utf8(text.data, text.length));
        REQUIRE(!is_json || fuzz_is_json(text.data, text.length));
    }
    buffer_free(&text);
    grammar_matcher_free(matcher);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!cache) {
        REQUIRE(lathe_tokenizer_open(fuzz_chat_model(), &tokenizer, NULL) == LATHE_OK);
        REQUIRE(!grammar_cache_create(tokenizer, FUZZ_MASK_WORDS * 32, CACHE_BYTES, &cache, NULL));
    }
    fuzz_input input = {data, size};
    size_t style = (uint8_t)(fuzz_take_byte(&input) - '0') % (COUNT_OF(STYLES) + 2);
    bool is_pattern = style == COUNT_OF(STYLES), is_grammar = style > COUNT_OF(STYLES);
    char *source = fuzz_take_text(&input);
    json_object *schema = NULL;
    if (is_pattern || is_grammar ||
        json_parse_text(source, strlen(source), &schema, NULL) == LATHE_OK) {
        grammar_builder builder = {0};
        grammar_part root = is_pattern   ? grammar_regex(&builder, source)
                            : is_grammar ? grammar_gbnf(&builder, source)
                                         : grammar_value(&builder, schema, &STYLES[style]);
        lathe_error error;
        grammar *compiled;
        if (fuzz_succeeded(grammar_compile(cache, &builder, root, &compiled, &error), &error)) {
            follow(compiled, input, style < 2);
            grammar_release(compiled);
        }
        grammar_builder_free(&builder);
    }
    REQUIRE(grammar_cache_bytes(cache) <= CACHE_BYTES);
    json_object_put(schema);
    free(source);
    return 0;
}
