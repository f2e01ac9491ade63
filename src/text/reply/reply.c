#include "text/reply/reply.h"

#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"

reply *reply_create(const reply_rules *rules, const text_decoder *decoder) {
    reply *r = calloc(1, sizeof *r);
    if (!r) return NULL;
    reply_parser_init(&r->parser, rules);
    r->decoder = *decoder;
    if (!rules->whole) return r;
    r->matcher = grammar_matcher_create(rules->whole, decoder->drop_leading_space);
    if (rules->answer) r->sent_answer = grammar_matcher_create(rules->answer, false);
    if (r->matcher && (r->sent_answer || !rules->answer)) return r;
    reply_free(r);
    return NULL;
}

void reply_free(reply *r) {
    if (!r) return;
    reply_parser_free(&r->parser);
    if (r->matcher) grammar_matcher_free(r->matcher);
    grammar_matcher_free(r->sent_answer);
    buffer_free(&r->lookahead);
    free(r);
}

/* A spent budget waits for the end of a character. */
static bool is_closing(const reply *r) {
    const reply_rules *rules = r->parser.rules;
    if (r->forced >= rules->language->forced_count) return false;
    return r->forced > 0 || (r->parser.place == IN_REASONING && r->decoder.pending_count == 0 &&
                             r->reasoning_tokens >= rules->reasoning_budget);
}

/* Follows the parser's calls, if it has just opened or mended them. */
static lathe_status follow_parser(reply *r, lathe_error *error) {
    reply_parser *parser = &r->parser;
    if (parser->call_matcher) {
        grammar_matcher_free(r->matcher);
        r->matcher = parser->call_matcher;
        parser->call_matcher = NULL;
    }
    return parser->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

bool reply_overrules_stop(const reply *r, lathe_token token) {
    return r->parser.stop == STOP_ENDS_VALUE &&
           tokenizer_is_stop(r->parser.rules->language->tokenizer, token);
}

lathe_status reply_push(reply *r, lathe_token token, lathe_error *error) {
    reply_parser *parser = &r->parser;
    const reply_language *language = parser->rules->language;
    if (parser->stop != STOP_IS_THE_MATCHERS && tokenizer_is_stop(language->tokenizer, token)) {
        if (parser->stop == STOP_ENDS_VALUE) reply_parser_end_value(parser);
        return follow_parser(r, error);
    }
    if (r->matcher && !grammar_matcher_accept(r->matcher, token)) {
        if (grammar_matcher_is_out_of_memory(r->matcher)) return FAIL_MEMORY(error);
        return FAIL(error, LATHE_ERROR_DEVICE, "token %d was sampled, which the mask forbids",
                    token);
    }
    if (tokenizer_is_stop(language->tokenizer, token)) return LATHE_OK;

    bool is_forced = is_closing(r), was_reasoning = parser->place == IN_REASONING;
    markup_decode(&language->markup, &r->decoder, token, &parser->pending);
    parser->unfinished = (span){(const char *)r->decoder.pending, r->decoder.pending_count};
    reply_parser_advance(parser);
    parser->unfinished.length = 0;
    r->forced += is_forced;
    r->reasoning_tokens += !is_forced && was_reasoning && parser->place == IN_REASONING;
    return follow_parser(r, error);
}

lathe_status reply_finish(reply *r, bool is_complete, lathe_error *error) {
    text_decoder_flush(&r->decoder, &r->parser.pending);
    reply_parser_finish(&r->parser, is_complete);
    return r->parser.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

bool reply_is_calling(const reply *r) { return r->parser.place >= BEFORE_NAME; }

bool reply_has_calls(const reply *r) {
    return r->parser.call_count > 0 && r->parser.arguments.place == ARGUMENTS_DONE;
}

/* ---- Stops ---- */

bool reply_may_stop_here(const reply *r) {
    return !r->parser.rules->has_fixed_answer || reply_is_calling(r) ||
           grammar_matcher_may_end(r->matcher);
}

bool reply_heeds_stop_strings(const reply *r) {
    return !r->parser.rules->has_fixed_answer || r->sent_answer;
}

static bool answer_takes(reply *r, span text) {
    bool is_taken = grammar_matcher_accept_markup(r->sent_answer, text.data, text.length);
    r->parser.failed |= grammar_matcher_is_out_of_memory(r->sent_answer);
    return is_taken;
}

bool reply_may_stop_after(reply *r, span unsent) {
    if (!r->sent_answer) return !r->parser.rules->has_fixed_answer;
    if (!answer_takes(r, unsent)) return false;
    bool is_whole = grammar_matcher_may_end(r->sent_answer);
    grammar_matcher_roll_back(r->sent_answer, 1);
    return is_whole;
}

void reply_note_sent(reply *r, span text) {
    if (!r->sent_answer || answer_takes(r, text)) return;
    /* The text spells a control token, so cannot be followed. The masks see it to its end. */
    grammar_matcher_free(r->sent_answer);
    r->sent_answer = NULL;
}

/* ---- Masks ---- */

bool reply_is_masked(const reply *r) {
    return r->matcher || r->parser.rules->banned_count > 0 || is_closing(r);
}

/* Whether any later token may have a mask. */
static bool may_be_masked(const reply *r) {
    const reply_rules *rules = r->parser.rules;
    bool may_reason = r->parser.place == IN_REASONING ||
                      (r->parser.place != IN_ANSWER && !r->parser.has_reasoned);
    return reply_is_masked(r) || rules->calls ||
           (may_reason && rules->reasoning_budget != REASONING_UNLIMITED);
}

static bool is_banned(const reply_rules *rules, lathe_token token) {
    for (int i = 0; i < rules->banned_count; i++)
        if (rules->banned[i] == token) return true;
    return false;
}

int32_t reply_fit_drafts(reply *r, const lathe_token *drafts, int32_t count) {
    const reply_parser *parser = &r->parser;
    const reply_rules *rules = parser->rules;
    if (!may_be_masked(r)) return count;
    if (is_closing(r)) return 0;
    if (parser->place == IN_REASONING)
        count = (int32_t)min64(count, (int64_t)rules->reasoning_budget - r->reasoning_tokens - 1);

    text_decoder decoder = r->decoder;
    buffer_truncate(&r->lookahead, 0);
    buffer_append(&r->lookahead, span_of(&parser->pending).data, parser->pending.length);
    int32_t fit = 0;
    for (; fit < count; fit++) {
        lathe_token token = drafts[fit];
        markup_decode(parser->markup, &decoder, token, &r->lookahead);
        if (r->lookahead.failed || is_banned(rules, token) ||
            !reply_parser_would_stay(parser, span_of(&r->lookahead)) ||
            (r->matcher && !grammar_matcher_accept(r->matcher, token)))
            break;
        if (r->matcher && grammar_matcher_is_slow(r->matcher)) {
            grammar_matcher_roll_back(r->matcher, 1);
            break;
        }
    }
    if (r->matcher) grammar_matcher_roll_back(r->matcher, (size_t)fit);
    return fit;
}

int32_t reply_forced_tokens(reply *r, lathe_token *tokens, int32_t limit) {
    if (!r->matcher) return 0;
    int32_t count = 0;
    while (count < limit) {
        lathe_token token = grammar_matcher_forced_token(r->matcher);
        if (token < 0 || !grammar_matcher_accept(r->matcher, token)) break;
        tokens[count++] = token;
    }
    grammar_matcher_roll_back(r->matcher, (size_t)count);
    return count;
}

typedef lathe_status mask_pass(grammar_matcher *matcher, uint32_t *allowed, lathe_error *error);

static lathe_status mask_after(mask_pass *pass, grammar_matcher *matcher, const lathe_token *drafts,
                               int32_t count, uint32_t *allowed, lathe_error *error) {
    int32_t taken = 0;
    while (taken < count && grammar_matcher_accept(matcher, drafts[taken])) taken++;
    lathe_status status = taken == count ? pass(matcher, allowed, error) : FAIL_MEMORY(error);
    grammar_matcher_roll_back(matcher, (size_t)taken);
    return status;
}

static void allow_stops(const reply_language *language, uint32_t *allowed) {
    for (lathe_token token = 0; token < language->token_count; token++)
        if (tokenizer_is_stop(language->tokenizer, token)) allowed[token / 32] |= 1U << token % 32;
}

lathe_status reply_mask(reply *r, const lathe_token *drafts, int32_t count, uint32_t *allowed,
                        lathe_error *error) {
    const reply_rules *rules = r->parser.rules;
    size_t bytes = (size_t)divide_up(rules->language->token_count, 32) * sizeof *allowed;
    if (is_closing(r)) {
        lathe_token token = rules->language->forced_close[r->forced];
        memset(allowed, 0, bytes);
        if (token < rules->language->token_count) allowed[token / 32] = 1U << token % 32;
        return LATHE_OK;
    }
    if (r->matcher)
        TRY(mask_after(grammar_matcher_mask, r->matcher, drafts, count, allowed, error));
    else
        memset(allowed, 0xFF, bytes);
    if (r->parser.stop != STOP_IS_THE_MATCHERS && count == 0) allow_stops(rules->language, allowed);
    for (int i = 0; i < rules->banned_count; i++)
        allowed[rules->banned[i] / 32] &= ~(1U << rules->banned[i] % 32);
    return LATHE_OK;
}

lathe_status reply_drop_fragments(reply *r, const lathe_token *drafts, int32_t count,
                                  uint32_t *allowed, lathe_error *error) {
    if (!r->matcher || is_closing(r)) return LATHE_OK;
    return mask_after(grammar_matcher_drop_fragments, r->matcher, drafts, count, allowed, error);
}
