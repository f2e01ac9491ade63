/* Reranking, in the form of Jina and Cohere that vLLM and llama-server serve. A request that has
 * "texts" for "documents" is in that of Hugging Face's Text Embeddings Inference. */
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "server/api/dialects.h"
#include "server/api/extensions.h"
#include "server/json_writer.h"

static bool has_texts(const task *t) { return strcmp(t->input_field, "texts") == 0; }

/* By logit, as a sigmoid makes the best ones equal. */
static int compare_replies(const void *a, const void *b) {
    const reply *left = a, *right = b;
    if (left->logit != right->logit) return left->logit > right->logit ? -1 : 1;
    return left->index - right->index;
}

static void write_results(const generation *g) {
    const task *t = g->task;
    buffer *out = &g->x->out;
    json_write(out, "[");
    for (int64_t i = 0; i < min64((int64_t)g->reply_count, t->top_n ? t->top_n : INT32_MAX); i++) {
        const reply *r = &g->replies[i];
        json_write_comma(out);
        json_write(out, "{'index':%d,%s:%g", r->index, has_texts(t) ? "score" : "relevance_score",
                   t->raw_scores ? r->logit : r->score);
        if (t->returns_documents) {
            json_object *text = task_prompts(t)[r->index];
            json_write(out, has_texts(t) ? ",'text':%.*s" : ",'document':{'text':%.*s}",
                       json_object_get_string_len(text), json_object_get_string(text));
        }
        json_write(out, "}");
    }
    json_write(out, "]");
}

static void respond(generation *g) {
    if (!generation_finish(g)) return;
    if (g->reply_count) qsort(g->replies, g->reply_count, sizeof *g->replies, compare_replies);
    buffer *out = &g->x->out;
    if (has_texts(g->task)) {
        write_results(g);
        return;
    }
    json_write(out, "{'id':%s,'object':'list','model':%s,'results':", g->id, g->named.source.name);
    write_results(g);
    json_write(out, ",'usage':{'prompt_tokens':%lld,'total_tokens':%lld}", g->usage.prompt_tokens,
               g->usage.prompt_tokens);
    if (g->usage.truncated_tokens)
        json_write(out, ",'truncated_tokens':%lld", g->usage.truncated_tokens);
    json_write(out, "}");
}

static void read_documents(task *t, fields *body) {
    field_require(body, t->input_field);
    size_t count = field_length(body, t->input_field);
    if (count > LIMIT_REPLIES)
        field_fail(body, t->input_field, "has %zu items, and the limit is %d a request", count,
                   LIMIT_REPLIES);
    for (size_t i = 0; i < count && !body->problem->status; i++) {
        json_object *text = json_object_array_get_idx(field_any(body, t->input_field), i);
        if (json_get(text, "text")) text = json_get(text, "text");
        if (!json_object_is_type(text, json_type_string))
            field_fail(body, t->input_field,
                       "item %zu is neither a string nor {\"text\": a string}", i);
        buffer_append(&t->prompts, (const void *)&text, sizeof(json_object *));
    }
    if (t->prompts.failed) problem_out_of_memory(body->problem);
}

void rerank_documents(exchange *x) {
    fields *body = &x->body;
    task t = task_begin(body, json_get(body->object, "texts") ? "texts" : "documents");
    t.embed = true;
    field_require(body, "query");
    t.query = field_of_type(body, "query", json_type_string);
    read_documents(&t, body);
    t.top_n = field_count(body, "top_n", 0, INT32_MAX, 0);
    t.returns_documents = has_texts(&t) ? field_bool(body, "return_text", false)
                                        : field_bool(body, "return_documents", true);
    t.raw_scores = field_bool(body, "raw_scores", !field_bool(body, "use_activation", true));
    t.truncate = !has_texts(&t); /* a bare list could not tell of it */
    extensions_read_recipe(&t, body);
    generation_run(x, &t, respond);
}
