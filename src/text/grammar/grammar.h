/* Constrained output: which tokens may come next.
 *
 *     builder (a description) -> cache (compiles it, once) -> matcher (follows one reply)
 *
 * Whatever a grammar matches is valid UTF-8, and every token that a mask allows leads to an end. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "lathe.h"

/* ---- Describing a grammar ---- */

/* Starts as {0}. It only records, copying what it is given: faults are reported by
 * grammar_compile, and the record is the cache's key. */
typedef struct grammar_builder {
    buffer parts, strings;
} grammar_builder;

/* A piece of one builder's grammar. It may be used any number of times. */
typedef int32_t grammar_part;

enum { GRAMMAR_UNBOUNDED = -1 };

void grammar_builder_free(grammar_builder *builder);

/* Exactly this text, in any tokens but control tokens. */
grammar_part grammar_text(grammar_builder *builder, const char *text);
/* A template's own text: the spelling of a control token in it stands for that token. So one
 * description serves whether or not the vocabulary has a token for "[TOOL_CALLS]". */
grammar_part grammar_markup(grammar_builder *builder, const char *markup);
/* Any text, up to and including the first `markup`. With NULL, any text at all. */
grammar_part grammar_until(grammar_builder *builder, const char *markup);
/* Text that the whole of `pattern` matches. */
grammar_part grammar_regex(grammar_builder *builder, const char *pattern);
/* Text that the rule "root" matches, in a grammar written as llama.cpp reads them. */
grammar_part grammar_gbnf(grammar_builder *builder, const char *source);
/* No white space, or a short run of it. */
grammar_part grammar_space(grammar_builder *builder);

grammar_part grammar_sequence(grammar_builder *builder, const grammar_part *parts, size_t count);
grammar_part grammar_choice(grammar_builder *builder, const grammar_part *parts, size_t count);
grammar_part grammar_repeat(grammar_builder *builder, grammar_part part, int32_t min, int32_t max);

#define GRAMMAR_LIST(...)                \
    (const grammar_part[]){__VA_ARGS__}, \
        sizeof((grammar_part[]){__VA_ARGS__}) / sizeof(grammar_part)
#define GRAMMAR_SEQUENCE(builder, ...) grammar_sequence((builder), GRAMMAR_LIST(__VA_ARGS__))
#define GRAMMAR_CHOICE(builder, ...) grammar_choice((builder), GRAMMAR_LIST(__VA_ARGS__))

/* How a schema's value is written. {0} is JSON. All strings but `name` are markup. */
typedef struct grammar_style {
    const char *name; /* put before an error's message, or NULL */
    /* The value is a function's arguments: an object, with its members in any order. What cannot
     * be enforced is left out, so the schema never fails to compile. Otherwise required members
     * come in the schema's order, and a keyword that cannot be enforced is an error that names it.
     */
    bool is_arguments;
    bool prefers_object; /* the value is one, unless none satisfies the schema */
    /* A call in Python: the outer object is (KEY=VALUE, ...), with bare keys unless that would be
     * ambiguous. Strings take either quote, and True, False and None stand beside JSON's words. */
    bool is_python;
    bool is_strict; /* of arguments: nothing is left out, if all can be enforced */
    /* Gemma 4: strings stand unescaped between two of these, and keys are bare, unless that
     * would be ambiguous. */
    const char *quote;
    /* Tagged parameters: the outer object has no braces or commas, and each member is
     *     before_key KEY after_key VALUE after_value
     * where a string VALUE is unquoted, unescaped and ends at the first `after_value`, and any
     * other is JSON, or Python's True, False or None. Give all three or none. */
    const char *before_key, *after_key, *after_value;
} grammar_style;

/* A value that `schema` accepts, with no white space around it. A NULL schema accepts any value;
 * a NULL style is {0}. */
grammar_part grammar_value(grammar_builder *builder, json_object *schema,
                           const grammar_style *style);

/* ---- Compiling ---- */

/* One tokenizer's compiled grammars. Any thread may use it. */
typedef struct grammar_cache grammar_cache;
/* Shared by any number of matchers, on any threads. */
typedef struct grammar grammar;

enum {
    GRAMMAR_CACHE_DEFAULT_BYTES = 128 << 20,
    /* A grammar in use outlives its place in the cache. Together they may fill it so many times. */
    GRAMMAR_HELD_CACHES = 4,
};

/* Costs nothing until the first compilation, which indexes the vocabulary. Masks have
 * `token_count` bits: the model's logits. The tokenizer must outlive the cache. */
lathe_status grammar_cache_create(const lathe_tokenizer *tokenizer, int32_t token_count,
                                  size_t max_bytes, grammar_cache **out, lathe_error *error);
/* Release its grammars and free their matchers first. */
void grammar_cache_free(grammar_cache *cache);
/* What it holds in grammars and masks: at most `max_bytes`. */
size_t grammar_cache_bytes(grammar_cache *cache);

/* Finds or compiles the grammar that `root` describes; other threads' matchers go on meanwhile.
 * A bad, unenforceable or oversized schema or pattern gives LATHE_ERROR_ARGUMENT. A large one
 * gives LATHE_ERROR_BUSY while those in use are over their bound. */
lathe_status grammar_compile(grammar_cache *cache, const grammar_builder *builder,
                             grammar_part root, grammar **out, lathe_error *error);
void grammar_release(grammar *compiled);

/* ---- Following a reply ---- */

/* For one thread at a time. */
typedef struct grammar_matcher grammar_matcher;

/* The matcher holds its own reference to `compiled`. `drop_leading_space` is text_decoder's: a
 * space that opens the first token is not part of the text. NULL if out of memory. */
grammar_matcher *grammar_matcher_create(grammar *compiled, bool drop_leading_space);
void grammar_matcher_free(grammar_matcher *matcher);

/* Writes all (token_count + 31) / 32 words of `allowed`: bit t % 32 of word t / 32 allows token t.
 * Stop tokens are allowed where the text may end, and alone once one has been accepted. Fails if
 * memory runs out, or the schema is too ambiguous to follow. */
lathe_status grammar_matcher_mask(grammar_matcher *matcher, uint32_t *allowed, lathe_error *error);
/* The plain twin of the above: tries each token in turn. */
lathe_status grammar_matcher_mask_plain(grammar_matcher *matcher, uint32_t *allowed,
                                        lathe_error *error);
/* Clears from that mask the tokens that would split literal text otherwise than the tokenizer does.
 * Every text stays within reach. Apply any bans first, so that a way round them is left. */
lathe_status grammar_matcher_drop_fragments(grammar_matcher *matcher, uint32_t *allowed,
                                            lathe_error *error);
/* The one token that those two would leave, or -1 if there are more, or that is costly to tell. */
lathe_token grammar_matcher_forced_token(grammar_matcher *matcher);

/* Whether the next mask may take many milliseconds, which a thread that others wait on cannot
 * spare. Another can prepare it; asking for it is then quick, and so is any failure. */
bool grammar_matcher_is_slow(const grammar_matcher *matcher);
void grammar_matcher_prepare(grammar_matcher *matcher);

/* False, with nothing changed, if the mask would not allow the token. Needs no mask first. A token
 * that is too ambiguous to follow is taken: the next mask is then slow, and fails with that cause.
 */
bool grammar_matcher_accept(grammar_matcher *matcher, lathe_token token);
/* Takes text that was written before the constraint began, as markup. It counts as one token. */
bool grammar_matcher_accept_markup(grammar_matcher *matcher, const char *markup, size_t length);
/* Whether memory has run out, which makes those two refuse whatever they are given. */
bool grammar_matcher_is_out_of_memory(const grammar_matcher *matcher);
/* Forgets the last `count` accepted tokens; there must be that many. */
void grammar_matcher_roll_back(grammar_matcher *matcher, size_t count);

/* Whether the text so far is a whole match. */
bool grammar_matcher_may_end(const grammar_matcher *matcher);
