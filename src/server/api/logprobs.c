#include "server/api/logprobs.h"

#include <math.h>

#include "server/json_writer.h"

/* JSON has no minus infinity; this is OpenAI's stand-in. */
static double finite_logprob(float logprob) { return logprob < -9999 ? -9999 : logprob; }

static const char *bytes_of(const generation *g, lathe_token token, size_t *length) {
    const char *bytes = lathe_token_bytes(g->tokenizer, token, length);
    if (!bytes) *length = 0; /* a row of padding in the output head */
    return bytes;
}

static bool is_utf8(const char *bytes, size_t length) {
    for (size_t at = 0, size; at < length; at += size) {
        size = json_character_length(bytes + at, length - at);
        if (!size) return false;
    }
    return true;
}

/* Part of a character is spelled "bytes:\xe2\x82", as OpenAI does, so that keys stay distinct. */
static void write_token(const generation *g, lathe_token token) {
    buffer *out = &g->x->out;
    size_t length;
    const char *bytes = bytes_of(g, token, &length);
    if (is_utf8(bytes, length)) {
        json_write(out, "%.*s", (int)length, bytes);
        return;
    }
    json_write(out, "'bytes:");
    for (size_t i = 0; i < length; i++) buffer_printf(out, "\\\\x%02x", (unsigned char)bytes[i]);
    json_write(out, "'");
}

void logprobs_write_piece(const generation *g, lathe_token token) {
    size_t length;
    const char *bytes = bytes_of(g, token, &length);
    if (is_utf8(bytes, length))
        write_token(g, token);
    else
        json_write_bytes(&g->x->out, bytes, length);
}

/* Leaves the object open. */
static void start_entry(const generation *g, lathe_logprob entry) {
    buffer *out = &g->x->out;
    json_write_comma(out);
    json_write(out, "{");
    if (g->task->api == DEFAULTS_LLAMA_SERVER) json_write(out, "'id':%d,", entry.token);
    json_write(out, "'token':");
    write_token(g, entry.token);
    json_write(out, ",'logprob':%g,'bytes':", finite_logprob(entry.logprob));
    size_t length;
    const char *bytes = bytes_of(g, entry.token, &length);
    json_write_bytes(out, bytes, length);
}

void logprobs_write_entries(const generation *g, const reply *r) {
    buffer *out = &g->x->out;
    json_write(out, "[");
    for (size_t i = 0; i < score_count(&r->scores); i++) {
        const scored_token *score = score_at(&r->scores, i);
        start_entry(g, score->chosen);
        json_write(out, ",'top_logprobs':[");
        for (int k = 0; k < score->top_count; k++) {
            start_entry(g, score_top(&r->scores, score, k));
            json_write(out, "}");
        }
        json_write(out, "]}");
    }
    json_write(out, "]");
}

static void write_member(const generation *g, lathe_logprob entry) {
    json_write_comma(&g->x->out);
    write_token(g, entry.token);
    json_write(&g->x->out, ":%g", finite_logprob(entry.logprob));
}

/* The likeliest tokens, and the chosen one even if it is not among them. */
static void write_alternatives(const generation *g, const score_list *list,
                               const scored_token *score) {
    if (isnan(score->chosen.logprob)) {
        json_write(&g->x->out, "null");
        return;
    }
    json_write(&g->x->out, "{");
    bool has_chosen = false;
    for (int k = 0; k < score->top_count; k++) {
        write_member(g, score_top(list, score, k));
        has_chosen |= score_top(list, score, k).token == score->chosen.token;
    }
    if (!has_chosen) write_member(g, score->chosen);
    json_write(&g->x->out, "}");
}

void logprobs_write_columns(const generation *g, const reply *r) {
    buffer *out = &g->x->out;
    const scored_token *scores = (const scored_token *)r->scores.tokens.data;
    size_t count = score_count(&r->scores);
    json_write(out, "{'tokens':[");
    for (size_t i = 0; i < count; i++) {
        json_write_comma(out);
        write_token(g, scores[i].chosen.token);
    }
    json_write(out, "],'token_logprobs':[");
    for (size_t i = 0; i < count; i++)
        json_write(out, i ? ",%g" : "%g", finite_logprob(scores[i].chosen.logprob));
    json_write(out, "],'text_offset':[");
    for (size_t i = 0; i < count; i++)
        json_write(out, i ? ",%lld" : "%lld", (long long)scores[i].offset);
    json_write(out, "],'top_logprobs':[");
    for (size_t i = 0; i < count; i++) {
        json_write_comma(out);
        write_alternatives(g, &r->scores, &scores[i]);
    }
    json_write(out, "]}");
}

/* A rank of 0 is one that is not known. */
static void write_ranked(const generation *g, lathe_logprob entry, int rank) {
    buffer *out = &g->x->out;
    json_write_comma(out);
    json_write(out, "'%d':{'logprob':%g,'rank':", entry.token, finite_logprob(entry.logprob));
    if (rank)
        json_write(out, "%d", rank);
    else
        json_write(out, "null");
    json_write(out, ",'decoded_token':");
    write_token(g, entry.token);
    json_write(out, "}");
}

void logprobs_write_prompt(const generation *g, const score_list *list) {
    buffer *out = &g->x->out;
    json_write(out, "[null");
    for (size_t i = 0; i < score_count(list); i++) {
        const scored_token *score = score_at(list, i);
        int rank = 0;
        for (int k = 0; k < score->top_count; k++)
            if (score_top(list, score, k).token == score->chosen.token) rank = k + 1;
        json_write(out, ",{");
        write_ranked(g, score->chosen, rank);
        for (int k = 0; k < score->top_count; k++)
            if (k + 1 != rank) write_ranked(g, score_top(list, score, k), k + 1);
        json_write(out, "}");
    }
    json_write(out, "]");
}
