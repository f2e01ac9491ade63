/* /tokenize and /detokenize. vLLM calls the text "prompt" and llama-server calls it "content";
 * both spellings are read, and both are written. */
#include <stdio.h>

#include "base/common.h"
#include "server/api/dialects.h"
#include "server/api/logprobs.h"
#include "server/api/openai_request.h"
#include "server/json_writer.h"

static void read_one_input(task *t, fields *body, json_type type) {
    field_require(body, t->input_field);
    json_object *input = field_of_type(body, t->input_field, type);
    buffer_append(&t->prompts, (const void *)&input, sizeof(json_object *));
    if (t->prompts.failed) problem_out_of_memory(body->problem);
}

static void write_pieces(generation *g) {
    buffer *out = &g->x->out;
    if (prompt_length(g->prompts) > LIMIT_ECHOED)
        field_fail(&g->x->body, "with_pieces", "is limited to %d tokens", LIMIT_ECHOED);
    json_write(out, "[");
    for (size_t i = 0; i < prompt_length(g->prompts) && !g->x->problem.status; i++) {
        json_write_comma(out);
        json_write(out, "{'id':%d,'piece':", prompt_tokens(g->prompts)[i]);
        logprobs_write_piece(g, prompt_tokens(g->prompts)[i]);
        json_write(out, "}");
    }
    json_write(out, "]");
}

static void respond_tokens(generation *g) {
    json_write(&g->x->out,
               "{'count':%lld,'max_model_len':%d,'tokens':", (long long)prompt_length(g->prompts),
               lathe_model_describe(g->model)->context);
    if (json_get_bool(g->x->body.object, "with_pieces", false))
        write_pieces(g);
    else
        json_write_tokens(&g->x->out, &g->prompts->tokens);
    json_write(&g->x->out, "}");
}

void tokens_tokenize(exchange *x) {
    fields *body = &x->body;
    task t = task_begin(body, "prompt");
    if (field_any(body, "messages")) {
        t.input_field = "messages";
        openai_read_chat(&t, body);
    } else if (field_any(body, "content")) {
        t.input_field = "content";
        t.unframed = !field_bool(body, "add_special", false);
        t.controls_are_text = !field_bool(body, "parse_special", true);
        t.mixes_tokens = json_get_array(body->object, "content") != NULL;
        read_one_input(&t, body, t.mixes_tokens ? json_type_array : json_type_string);
    } else {
        t.unframed = !field_bool(body, "add_special_tokens", true);
        read_one_input(&t, body, json_type_string);
    }
    field_bool(body, "with_pieces", false);
    t.only_tokenizes = true;
    generation_run(x, &t, respond_tokens);
}

static void respond_text(generation *g) {
    char *text;
    size_t length;
    lathe_error error;
    if (lathe_detokenize(g->tokenizer, prompt_tokens(g->prompts), prompt_length(g->prompts), &text,
                         &length, &error) != LATHE_OK) {
        problem_from_error(&g->x->problem, "tokens", &error);
        return;
    }
    if (length <= LIMIT_BODY_BYTES)
        json_write(&g->x->out, "{'prompt':%.*s,'content':%.*s}", (int)length, text, (int)length,
                   text);
    else
        field_fail(&g->x->body, "tokens", "spell more than %d bytes; send fewer", LIMIT_BODY_BYTES);
    lathe_free(text);
}

void tokens_detokenize(exchange *x) {
    task t = task_begin(&x->body, "tokens");
    read_one_input(&t, &x->body, json_type_array);
    t.only_tokenizes = true;
    generation_run(x, &t, respond_text);
}

static void respond_rendered(generation *g) {
    char *text;
    size_t length;
    lathe_error error;
    if (lathe_chat_text(g->tokenizer, g->prompts->chat.data, &text, &length, &error) != LATHE_OK) {
        task_fail(g->task, "messages", &error, &g->x->problem);
        return;
    }
    json_write(&g->x->out, "{'prompt':%.*s}", (int)length, text);
    lathe_free(text);
}

/* llama-server's /apply-template: the prompt of a chat, as text. */
void tokens_apply_template(exchange *x) {
    task t = task_begin(&x->body, "messages");
    openai_read_chat(&t, &x->body);
    t.only_tokenizes = t.only_renders = true;
    generation_run(x, &t, respond_rendered);
}

void tokens_write_description(const generation *g, const char *absent) {
    static const char *const NAMES[] = {"bos_token", "eos_token", "pad_token", "unk_token"};
    buffer *out = &g->x->out;
    for (size_t i = 0; i < COUNT_OF(NAMES); i++) {
        char source[32], *spelling = NULL;
        snprintf(source, sizeof source, "{{ %s }}", NAMES[i]);
        out->failed |=
            lathe_template_render(g->tokenizer, source, "{}", &spelling, NULL, NULL) != LATHE_OK;
        json_write(out, "%s:%s,", NAMES[i], spelling && *spelling ? spelling : absent);
        lathe_free(spelling);
    }
    const char *source = lathe_chat_template(g->tokenizer);
    json_write(out, "'chat_template':%s", source ? source : absent);
}

static void respond_description(generation *g) {
    json_write(&g->x->out, "{'model_max_length':%d,", lathe_model_describe(g->model)->context);
    tokens_write_description(g, NULL);
    json_write(&g->x->out, "}");
}

/* vLLM's /tokenizer_info, by which lm-evaluation-harness finds that it can tokenize here. */
void tokens_describe(exchange *x) {
    task t = task_begin(&x->body, "prompt");
    t.model = x->model_query;
    generation_run(x, &t, respond_description);
}
