/* lathe rerank: how well each line of a file answers a query. */
#include <string.h>

#include "base/error.h"
#include "cli/corpus.h"
#include "hub/name.h"
#include "server/json_writer.h"

typedef struct rerank_settings {
    corpus_settings corpus;
    int64_t top;
} rerank_settings;

typedef struct ranked {
    float logit; /* a sigmoid would make the best ones equal */
    size_t index;
    buffer line;
} ranked;

typedef struct ranking {
    size_t top;  /* 0 to write every score as it comes */
    buffer best; /* ranked[], of up to twice that many */
} ranking;

static int compare_ranks(const void *a, const void *b) {
    const ranked *left = a, *right = b;
    if (left->logit != right->logit) return left->logit > right->logit ? -1 : 1;
    return left->index < right->index ? -1 : 1;
}

static void keep_best(ranking *r, size_t most) {
    ranked *best = (ranked *)r->best.data;
    size_t count = r->best.length / sizeof *best;
    if (count) qsort(best, count, sizeof *best, compare_ranks);
    while (count > most) buffer_free(&best[--count].line);
    buffer_truncate(&r->best, count * sizeof *best);
}

static lathe_status take_score(void *context, const corpus_item *item, results *out,
                               lathe_error *error) {
    ranking *r = context;
    if (out->is_npy) return results_add_row(out, &item->event->score, sizeof(float), error);
    ranked next = {item->event->logit, item->index, {0}};
    corpus_write_opening(&next.line, item);
    json_write(&next.line, "'relevance_score':%g,'text':%.*s}\n", item->event->score,
               (int)item->source->text.length, item->source->text.data);
    if (r->top && !next.line.failed) buffer_append(&r->best, &next, sizeof next);
    lathe_status status = next.line.failed || r->best.failed ? FAIL_MEMORY(error) : LATHE_OK;
    if (status == LATHE_OK && !r->top)
        status = results_add_row(out, next.line.data, next.line.length, error);
    if (status != LATHE_OK || !r->top) buffer_free(&next.line);
    if (r->best.length > 2 * r->top * sizeof next) keep_best(r, r->top);
    return status;
}

static lathe_status write_best(void *context, results *out, lathe_error *error) {
    ranking *r = context;
    keep_best(r, r->top);
    const ranked *best = (const ranked *)r->best.data;
    for (size_t i = 0; i < r->best.length / sizeof *best; i++)
        TRY(results_add_row(out, best[i].line.data, best[i].line.length, error));
    return LATHE_OK;
}

static lathe_status rerank(cli_model *model, char **operands, const void *context,
                           lathe_error *error) {
    const rerank_settings *s = context;
    const char *query = cli_skip_mark(operands[0]), *output = s->corpus.output;
    TRY(cli_check_text("the query", query, strlen(query), error));
    if (s->top && output && name_ends_with(output, ".npy"))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "an array has a score for every text; leave out --top, or write JSON lines");
    ranking r = {.top = (size_t)s->top};
    corpus_job job = {.settings = &s->corpus,
                      .path = operands[1],
                      .query = query,
                      .take = take_score,
                      .finish = write_best,
                      .context = &r};
    lathe_status status = corpus_run(model, &job, error);
    keep_best(&r, 0);
    buffer_free(&r.best);
    return status;
}

int command_rerank(int argc, char **argv) {
    rerank_settings settings = {0};
    cli_option options[] = {
        [CORPUS_OPTION_COUNT] = {"top", "N",
                                 "give only the N best, best first (default: all, in order)",
                                 .integer = &settings.top, .minimum = 1, .maximum = INT32_MAX},
        {0},
    };
    corpus_list_options(&settings.corpus, options);
    cli_syntax syntax = {
        .operands = "MODEL QUERY [FILE]",
        .summary = "Scores each line of FILE, or of standard input, as an answer to QUERY.",
        .options = options,
        .pulls = true};
    return cli_model_command(syntax, argc, argv, rerank, &settings);
}
