#include "text/tokenizer/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"

/* Only a repeated group needs more than the first; the pages are touched as they are used. */
enum { FIRST_STACK_BYTES = 32 << 10, MAX_STACK_BYTES = 64 << 20 };

struct pattern {
    pcre2_code *code;
    char source[];
};

struct pattern_scratch {
    pcre2_match_data *match;
    pcre2_match_context *context;
    pcre2_jit_stack *stack;
};

/* Unicode's White_Space. PCRE2's \s also takes U+180E, and older releases lack the property. */
#define WHITE_SPACE "\\t-\\r\\x{85}\\p{Z}"

/* The script alone. From 10.40, PCRE2's \p{Han} also takes the punctuation that goes with it. */
#define HAN_SCRIPT (PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40 ? "\\p{sc:Han}" : "\\p{Han}")

/* The first bracket or && that is not escaped, or else the end. */
static const char *next_class_mark(const char *at) {
    for (; *at && *at != '[' && *at != ']' && strncmp(at, "&&", 2) != 0; at++)
        at += at[0] == '\\' && at[1];
    return at;
}

/* Whether the class that opens here is [A&&[B]]. */
static bool is_intersection(const char *at) {
    at = next_class_mark(at + 1);
    return strncmp(at, "&&[", 3) == 0 && strncmp(next_class_mark(at + 3), "]]", 2) == 0;
}

/* [A&&[B]] becomes (?:(?=[A])[B]). False for the other set operations, which PCRE2 would misread as
 * literal characters. */
static bool translate(const char *source, buffer *out) {
    bool in_class = false, intersects = false;
    buffer_append_string(out, "");
    for (const char *at = source; *at; at++) {
        if (at[0] == '\\' && at[1]) {
            at++;
            if (*at == 's')
                buffer_append_string(out, in_class ? WHITE_SPACE : "[" WHITE_SPACE "]");
            else if (*at == 'S' && !in_class)
                buffer_append_string(out, "[^" WHITE_SPACE "]");
            else if (strncmp(at, "p{Han}", 6) == 0)
                buffer_append_string(out, HAN_SCRIPT), at += 5;
            else
                buffer_append(out, at - 1, 2);
            continue;
        }
        if (!in_class && at[0] == '[' && at[1] != '^' && is_intersection(at)) {
            buffer_append_string(out, "(?:(?=");
            intersects = true;
        } else if (intersects && (at[0] == ']' || strncmp(at, "&&", 2) == 0)) {
            in_class = intersects = *at != ']';
            buffer_append_string(out, intersects ? "])[" : "])");
            at += intersects ? 2 : 1;
            continue;
        }
        if (in_class && (at[0] == '[' || (at[0] == '&' && at[1] == '&'))) return false;
        if (*at == '[' || *at == ']') in_class = *at == '[';
        buffer_append(out, at, 1);
    }
    return true;
}

static lathe_status compile_code(const char *given, const char *source, uint32_t options,
                                 pattern **out, lathe_error *error) {
    int code;
    size_t offset;
    pattern *compiled = malloc(sizeof *compiled + strlen(given) + 1);
    if (!compiled) return FAIL_MEMORY(error);
    memcpy(compiled->source, given, strlen(given) + 1);
    compiled->code = pcre2_compile((PCRE2_SPTR)source, PCRE2_ZERO_TERMINATED, PCRE2_UTF | options,
                                   &code, &offset, NULL);
    if (!compiled->code) {
        free(compiled);
        if (code == PCRE2_ERROR_HEAP_FAILED) return FAIL_MEMORY(error);
        PCRE2_UCHAR reason[160];
        pcre2_get_error_message(code, reason, sizeof reason);
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "%s", (const char *)reason);
    }
    /* Where there is no JIT, matching falls to the interpreter, with the same results. */
    (void)pcre2_jit_compile(compiled->code, PCRE2_JIT_COMPLETE);
    *out = compiled;
    return LATHE_OK;
}

lathe_status pattern_compile(const char *source, bool is_literal, pattern **out,
                             lathe_error *error) {
    buffer translated = {0};
    lathe_status status;
    if (is_literal)
        status = compile_code(source, source, PCRE2_LITERAL, out, error);
    else if (!translate(source, &translated))
        status = FAIL(error, LATHE_ERROR_UNSUPPORTED, "nested character classes are not supported");
    else if (translated.failed)
        status = FAIL_MEMORY(error);
    else
        status = compile_code(source, translated.data,
                              PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, out, error);
    buffer_free(&translated);
    if (status != LATHE_OK) error_prefix(error, "the pattern \"%.80s\"", source);
    return status;
}

const char *pattern_source(const pattern *compiled) { return compiled->source; }

void pattern_free(pattern *compiled) {
    if (!compiled) return;
    pcre2_code_free(compiled->code);
    free(compiled);
}

pattern_scratch *pattern_scratch_new(void) {
    pattern_scratch *scratch = calloc(1, sizeof *scratch);
    if (!scratch) return NULL;
    scratch->match = pcre2_match_data_create(1, NULL);
    scratch->context = pcre2_match_context_create(NULL);
    if (scratch->match && scratch->context) return scratch;
    pattern_scratch_free(scratch);
    return NULL;
}

void pattern_scratch_free(pattern_scratch *scratch) {
    if (!scratch) return;
    pcre2_match_data_free(scratch->match);
    pcre2_match_context_free(scratch->context);
    pcre2_jit_stack_free(scratch->stack);
    free(scratch);
}

static int match_once(const pattern_search *search) {
    /* An empty match where the last one ended would never advance. */
    uint32_t options = PCRE2_NO_UTF_CHECK | (search->found ? PCRE2_NOTEMPTY_ATSTART : 0);
    return pcre2_match(search->compiled->code, (PCRE2_SPTR)search->text, search->length,
                       search->end, options, search->scratch->match, search->scratch->context);
}

lathe_status pattern_next(pattern_search *search, lathe_error *error) {
    pattern_scratch *scratch = search->scratch;
    int result = match_once(search);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT && !scratch->stack) {
        scratch->stack = pcre2_jit_stack_create(FIRST_STACK_BYTES, MAX_STACK_BYTES, NULL);
        if (!scratch->stack) return FAIL_MEMORY(error);
        pcre2_jit_stack_assign(scratch->context, NULL, scratch->stack);
        result = match_once(search);
    }
    if (result == PCRE2_ERROR_NOMEMORY) return FAIL_MEMORY(error);
    if (result < PCRE2_ERROR_NOMATCH) {
        PCRE2_UCHAR reason[160];
        pcre2_get_error_message(result, reason, sizeof reason);
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the tokenizer's pattern cannot split this text: %s", (const char *)reason);
    }
    const size_t *offsets = pcre2_get_ovector_pointer(scratch->match);
    search->found = result >= 0;
    search->start = search->found ? offsets[0] : search->length;
    search->end = search->found ? offsets[1] : search->length;
    return LATHE_OK;
}
