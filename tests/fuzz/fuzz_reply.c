/* One byte that picks a format, one of settings, and the reply that the model aims for. */
#include <string.h>

#include "base/common.h"
#include "support/fuzz.h"
#include "text/reply/reply.h"

enum { MOST_TOKENS = 400, DRAFTS = 3, TEXT_STOP = 256 };
enum { REQUIRES_CALL = 1, FORBIDS_CALLS = 2, HAS_SCHEMA = 4, HAS_BUDGET = 8, SPELLS_BYTES = 16 };

static const char *const FORMATS[] = {"qwen",     "qwen-xml",    "glm",     "glm4.5",
                                      "deepseek", "deepseek-r1", "kimi",    "llama3",
                                      "mistral",  "gemma4",      "harmony", "mistral-nemo",
                                      "granite3", "muse",        "lfm2",    "nemotron"};

static const char CHAT[] =
    "{\"messages\": [], \"tools\": [{\"function\": {\"name\": \"f\", \"parameters\": "
    "{\"properties\": {\"n\": {\"type\": \"integer\"}, \"s\": {\"type\": \"string\"}, \"a\": {}, "
    "\"u\": {\"type\": [\"string\", \"number\", \"null\"]}, \"l\": {\"type\": \"array\"}}}}}, "
    "{\"function\": {\"name\": \"f2\"}}]}";

static lathe_tokenizer *tokenizer;
static reply_language *languages[COUNT_OF(FORMATS)];

/* Calls come in order, under declared names, and the arguments of a whole one are JSON. */
static void check_output(const reply_output *output) {
    REQUIRE(fuzz_is_utf8(output->reasoning.data, output->reasoning.length));
    REQUIRE(fuzz_is_utf8(output->answer.data, output->answer.length));
    REQUIRE(fuzz_is_utf8(output->call_text.data, output->call_text.length));
    const call_piece *pieces = (const call_piece *)output->call_pieces.data;
    buffer arguments = {0};
    int32_t calls = 0;
    for (size_t i = 0; i < output->call_pieces.length / sizeof *pieces; i++) {
        const char *text = output->call_text.data + pieces[i].start;
        calls += pieces[i].kind == LATHE_EVENT_CALL_START;
        REQUIRE(pieces[i].call == calls - 1);
        if (pieces[i].kind == LATHE_EVENT_CALL_START) {
            REQUIRE(pieces[i].length <= 2 && strncmp(text, "f2", pieces[i].length) == 0);
            buffer_truncate(&arguments, 0);
        } else if (pieces[i].kind == LATHE_EVENT_ARGUMENTS) {
            buffer_append(&arguments, text, pieces[i].length);
        } else {
            REQUIRE(fuzz_is_json(arguments.data, arguments.length));
        }
    }
    buffer_free(&arguments);
}

static void follow(const reply_rules *rules, const lathe_token *aims, size_t count) {
    reply *r = reply_create(rules, &(text_decoder){.tokenizer = tokenizer});
    REQUIRE(r);
    lathe_error error;
    bool has_ended = false;
    for (size_t i = 0; i <= count && i < MOST_TOKENS && !has_ended; i++) {
        lathe_token token = i < count ? aims[i] : TEXT_STOP;
        if (i % 16 == 0 && i + DRAFTS <= count) reply_fit_drafts(r, aims + i, DRAFTS);
        if (reply_is_masked(r)) {
            uint32_t mask[FUZZ_MASK_WORDS];
            if (!fuzz_succeeded(reply_mask(r, NULL, 0, mask, &error), &error)) break;
            token = fuzz_allowed_token(mask, token);
        }
        REQUIRE(reply_push(r, token, &error) == LATHE_OK);
        has_ended = tokenizer_is_stop(tokenizer, token);
    }
    REQUIRE(reply_finish(r, has_ended, &error) == LATHE_OK);
    check_output(&r->parser.output);
    reply_free(r);
}

/* Markup is a token of its own, unless it is to be spelled or the text is not UTF-8. */
static lathe_token *tokens_of(fuzz_input text, bool spells_bytes, size_t *count) {
    lathe_token *tokens;
    if (!spells_bytes && lathe_tokenize(tokenizer, (const char *)text.data, text.size,
                                        LATHE_TOKENIZE_CONTROL, &tokens, count, NULL) == LATHE_OK)
        return tokens;
    tokens = calloc(text.size + 1, sizeof *tokens);
    REQUIRE(tokens);
    for (size_t i = 0; i < text.size; i++) tokens[i] = text.data[i];
    *count = text.size;
    return tokens;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!tokenizer) REQUIRE(lathe_tokenizer_open(fuzz_chat_model(), &tokenizer, NULL) == LATHE_OK);
    fuzz_input input = {data, size};
    size_t format = fuzz_take_byte(&input) % COUNT_OF(FORMATS);
    uint8_t settings = fuzz_take_byte(&input);
    if (!languages[format])
        REQUIRE(!reply_language_create(tokenizer, FUZZ_MASK_WORDS * 32, FORMATS[format],
                                       &languages[format], NULL));
    lathe_request request = {.prompt = (lathe_token[]){'>'},
                             .prompt_count = 1,
                             .chat = CHAT,
                             .tool_choice = settings & REQUIRES_CALL   ? LATHE_TOOLS_REQUIRED
                                            : settings & FORBIDS_CALLS ? LATHE_TOOLS_NONE
                                                                       : LATHE_TOOLS_AUTO,
                             .schema = settings & HAS_SCHEMA ? "{\"type\": \"array\"}" : NULL,
                             .reasoning_budget = settings & HAS_BUDGET ? 5 : 0};
    reply_rules *rules;
    REQUIRE(reply_rules_create(languages[format], &request, &rules, NULL) == LATHE_OK);
    if (!rules) return 0;
    size_t count;
    lathe_token *aims = tokens_of(input, settings & SPELLS_BYTES, &count);
    follow(rules, aims, count);
    free(aims);
    reply_rules_free(rules);
    return 0;
}
