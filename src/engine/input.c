#include "engine/input.h"

#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/error.h"
#include "base/sized_struct.h"
#include "engine/model.h"

/* ---- The recipe ---- */

static const model_recipe *recipe_of(const lathe_model *model) {
    return &model->spec.traits.recipe;
}

static int32_t longest_input(const lathe_model *model) {
    int32_t stated = recipe_of(model)->longest_input;
    return (int32_t)min64(stated ? stated : INT32_MAX, model->info.context);
}

lathe_status input_require_embedder(const lathe_model *model, lathe_error *error) {
    if (!recipe_of(model)->pair) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "this model is a reranker, and gives no embeddings: choose an embedding model");
}

lathe_status input_require_reranker(const lathe_model *model, lathe_error *error) {
    if (recipe_of(model)->pair) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                "this model has no head that scores a query and a document: choose a reranker");
}

void lathe_model_recipe(const lathe_model *model, lathe_recipe *out) {
    static const char *const poolings[] = {
        [POOL_LAST] = "last", [POOL_MEAN] = "mean", [POOL_FIRST] = "first"};
    const model_traits *traits = &model->spec.traits;
    const model_recipe *own = recipe_of(model);
    lathe_recipe all = {.can_generate = !traits->lacks_head,
                        .can_embed = input_require_embedder(model, NULL) == LATHE_OK,
                        .can_rerank = own->pair != PAIR_NONE,
                        .is_encoder = traits->is_encoder,
                        .normalises = !own->keeps_length,
                        .pooling = poolings[traits->pooling],
                        .longest_input = longest_input(model),
                        .prompt_names = own->prompt_names,
                        .prompts = own->prompts,
                        .prompt_count = (size_t)own->prompt_count,
                        .default_prompt_name = own->default_prompt_name};
    sized_struct_write(out, out->size, &all, sizeof all);
}

void lathe_request_set_input(lathe_request *request, const lathe_input *input) {
    request->prompt = input->tokens;
    request->prompt_count = input->count;
    request->second_start = input->second_start;
    request->unpooled_count = input->unpooled_count;
}

/* ---- Putting an input together ---- */

typedef struct token_run {
    lathe_token *tokens;
    size_t count;
} token_run;

/* Only the two texts may be cut. */
typedef enum part { OPENING, FIRST_TEXT, MIDDLE, SECOND_TEXT, CLOSING, PART_COUNT } part;

typedef struct assembly {
    const lathe_model *model;
    lathe_input_options options;
    const char *prompt; /* or NULL */
    token_run parts[PART_COUNT];
    size_t unpooled_count;
    lathe_error *error;
} assembly;

static lathe_status find_prompt(assembly *a) {
    const model_recipe *own = recipe_of(a->model);
    const char *name = a->options.prompt_name ? a->options.prompt_name : own->default_prompt_name;
    a->prompt = a->options.prompt;
    if (a->prompt || !name || !*name) return LATHE_OK;
    for (int32_t i = 0; i < own->prompt_count; i++)
        if (strcmp(own->prompt_names[i], name) == 0) a->prompt = own->prompts[i];
    if (a->prompt) return LATHE_OK;
    buffer known = {0};
    for (int32_t i = 0; i < own->prompt_count; i++)
        buffer_printf(&known, "%s%s", i ? ", " : "", own->prompt_names[i]);
    error_set(a->error, LATHE_ERROR_ARGUMENT, "the model has no prompt named \"%.80s\"; it has %s",
              name, known.length && !known.failed ? known.data : "none");
    buffer_free(&known);
    return LATHE_ERROR_ARGUMENT;
}

static lathe_status start(assembly *a, const lathe_input_options *given) {
    if (given)
        TRY(sized_struct_read(&a->options, sizeof a->options, given, "lathe_input_options",
                              a->error));
    if (a->options.max_tokens < 0)
        return FAIL(a->error, LATHE_ERROR_ARGUMENT, "max_tokens must not be negative");
    return find_prompt(a);
}

static lathe_status encode(assembly *a, const char *text, size_t length, unsigned flags,
                           token_run *out) {
    return lathe_tokenize(a->model->tokenizer, text, length, flags, &out->tokens, &out->count,
                          a->error);
}

/* Bytes that are not UTF-8 are left for the tokenizer to judge. */
static void append_lowered(buffer *out, const char *text, size_t length) {
    for (size_t at = 0; at < length;) {
        utf8proc_int32_t code;
        utf8proc_uint8_t lowered[4];
        utf8proc_ssize_t size = utf8proc_iterate((const utf8proc_uint8_t *)text + at,
                                                 (utf8proc_ssize_t)(length - at), &code);
        if (size > 0)
            buffer_append(out, lowered, utf8proc_encode_char(utf8proc_tolower(code), lowered));
        else
            buffer_append(out, text + at, 1);
        at += (size_t)max64(size, 1);
    }
}

/* `lead` may be NULL. It is tokenized with the text, as the two may share a token. */
static lathe_status encode_text(assembly *a, const char *lead, const char *text, size_t length,
                                token_run *out) {
    buffer joined = {0};
    const struct {
        const char *text;
        size_t length;
    } pieces[] = {{lead, lead ? strlen(lead) : 0}, {text, length}};
    for (size_t i = 0; i < COUNT_OF(pieces); i++) {
        if (recipe_of(a->model)->lowers_case)
            append_lowered(&joined, pieces[i].text, pieces[i].length);
        else if (pieces[i].length)
            buffer_append(&joined, pieces[i].text, pieces[i].length);
    }
    unsigned flags = a->options.control ? LATHE_TOKENIZE_CONTROL : 0;
    lathe_status status =
        joined.failed ? FAIL_MEMORY(a->error) : encode(a, joined.data, joined.length, flags, out);
    buffer_free(&joined);
    return status;
}

/* The tokens that the tokenizer puts around any text. */
static lathe_status encode_frame(assembly *a) {
    token_run *opening = &a->parts[OPENING], *closing = &a->parts[CLOSING];
    TRY(encode(a, "", 0, LATHE_TOKENIZE_START, opening));
    TRY(encode(a, "", 0, LATHE_TOKENIZE_FRAME, closing));
    closing->count -= opening->count;
    memmove(closing->tokens, closing->tokens + opening->count,
            closing->count * sizeof *closing->tokens);
    return LATHE_OK;
}

/* As the tokenizers library does: the shorter text keeps up to half of the room. */
static void cut_to(size_t room, size_t *first, size_t *second) {
    size_t *shorter = *first > *second ? second : first,
           *longer = shorter == first ? second : first;
    if (*shorter > room / 2) *shorter = room / 2;
    *longer = room - *shorter;
}

static size_t count_before(const assembly *a, part end) {
    size_t count = 0;
    for (part i = 0; i < end; i++) count += a->parts[i].count;
    return count;
}

static lathe_status join(assembly *a, bool is_pair, lathe_input **out) {
    size_t whole = count_before(a, PART_COUNT);
    size_t *first = &a->parts[FIRST_TEXT].count, *second = &a->parts[SECOND_TEXT].count;
    size_t fixed = whole - *first - *second;
    size_t limit = a->options.max_tokens ? min64(a->options.max_tokens, a->model->info.context)
                                         : longest_input(a->model);
    if (whole > limit && (!a->options.truncate || fixed >= limit))
        return FAIL(a->error, LATHE_ERROR_CONTEXT,
                    "the input has %zu tokens, and the limit is %zu: %s", whole, limit,
                    a->options.truncate ? "that leaves no room for any text"
                                        : "shorten it, or allow it to be truncated");
    if (whole > limit) cut_to(limit - fixed, first, second);

    size_t count = count_before(a, PART_COUNT);
    lathe_input *input = malloc(sizeof *input + count * sizeof(lathe_token));
    if (!input) return FAIL_MEMORY(a->error);
    lathe_token *tokens = (lathe_token *)(input + 1);
    for (part i = 0; i < PART_COUNT; i++)
        if (a->parts[i].count)
            memcpy(tokens + count_before(a, i), a->parts[i].tokens,
                   a->parts[i].count * sizeof *tokens);
    *input = (lathe_input){.tokens = tokens,
                           .count = count,
                           .second_start = is_pair ? count_before(a, SECOND_TEXT) : 0,
                           .unpooled_count = min64(a->unpooled_count, max64(count, 1) - 1),
                           .cut_count = whole - count};
    *out = input;
    return LATHE_OK;
}

static lathe_status finish(assembly *a, lathe_status status, bool is_pair, lathe_input **out) {
    if (status == LATHE_OK) status = join(a, is_pair, out);
    for (part i = 0; i < PART_COUNT; i++) lathe_free(a->parts[i].tokens);
    return status;
}

/* ---- One text ---- */

static lathe_status encode_single(assembly *a, const char *text, size_t length) {
    TRY(encode_frame(a));
    TRY(encode_text(a, a->prompt, text, length, &a->parts[FIRST_TEXT]));
    if (!a->prompt || !*a->prompt || !recipe_of(a->model)->skips_prompt) return LATHE_OK;
    token_run alone = {0};
    TRY(encode_text(a, a->prompt, NULL, 0, &alone));
    a->unpooled_count = a->parts[OPENING].count + alone.count;
    lathe_free(alone.tokens);
    return LATHE_OK;
}

lathe_status lathe_embed_input(const lathe_model *model, const char *text, size_t length,
                               const lathe_input_options *options, lathe_input **input,
                               lathe_error *error) {
    if (input) *input = NULL;
    if (!model || !input || (!text && length))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "model, text and input must not be NULL");
    TRY(input_require_embedder(model, error));
    assembly a = {.model = model, .error = error};
    TRY(start(&a, options));
    return finish(&a, encode_single(&a, text, length), false, input);
}

/* ---- A query and a document ---- */

static lathe_status encode_separators(assembly *a) {
    TRY(encode_frame(a));
    const token_run *closing = &a->parts[CLOSING];
    token_run *middle = &a->parts[MIDDLE];
    middle->count = closing->count * (recipe_of(a->model)->pair == PAIR_TWO_SEPARATORS ? 2 : 1);
    middle->tokens = calloc(middle->count + 1, sizeof *middle->tokens);
    if (!middle->tokens) return FAIL_MEMORY(a->error);
    for (size_t i = 0; i < middle->count; i++)
        middle->tokens[i] = closing->tokens[i % closing->count];
    return LATHE_OK;
}

static lathe_status encode_pair(assembly *a, const char *query, size_t query_length,
                                const char *document, size_t document_length) {
    TRY(encode_separators(a));
    TRY(encode_text(a, a->prompt, query, query_length, &a->parts[FIRST_TEXT]));
    return encode_text(a, NULL, document, document_length, &a->parts[SECOND_TEXT]);
}

/* The words that Qwen3-Reranker was trained on. What lies between the opening and the closing is
 * tokenized as one text, and loses its end if it is too long. */
static lathe_status encode_question(assembly *a, const char *query, size_t query_length,
                                    const char *document, size_t document_length) {
    static const char opening[] =
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        "and the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n"
        "<|im_start|>user\n";
    static const char closing[] = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";
    static const char usual_instruction[] =
        "Given a web search query, retrieve relevant passages that answer the query";
    TRY(encode(a, opening, strlen(opening), LATHE_TOKENIZE_CONTROL, &a->parts[OPENING]));
    TRY(encode(a, closing, strlen(closing), LATHE_TOKENIZE_CONTROL, &a->parts[CLOSING]));
    buffer body = {0};
    buffer_printf(&body, "<Instruct>: %s\n<Query>: ", a->prompt ? a->prompt : usual_instruction);
    if (query_length) buffer_append(&body, query, query_length);
    buffer_printf(&body, "\n<Document>: ");
    if (document_length) buffer_append(&body, document, document_length);
    lathe_status status = body.failed
                              ? FAIL_MEMORY(a->error)
                              : encode_text(a, NULL, body.data, body.length, &a->parts[FIRST_TEXT]);
    buffer_free(&body);
    return status;
}

lathe_status lathe_rerank_input(const lathe_model *model, const char *query, size_t query_length,
                                const char *document, size_t document_length,
                                const lathe_input_options *options, lathe_input **input,
                                lathe_error *error) {
    if (input) *input = NULL;
    if (!model || !input || (!query && query_length) || (!document && document_length))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "model, query, document and input must not be NULL");
    TRY(input_require_reranker(model, error));
    assembly a = {.model = model, .error = error};
    TRY(start(&a, options));
    bool is_pair = recipe_of(model)->pair != PAIR_QUESTION;
    lathe_status status = (is_pair ? encode_pair : encode_question)(&a, query, query_length,
                                                                    document, document_length);
    return finish(&a, status, is_pair, input);
}
