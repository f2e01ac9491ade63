#include "server/recipe_inputs.h"

#include <stdatomic.h>
#include <string.h>

#include "base/thread_pool.h"

enum { BYTES_WORTH_THREADS = 32 << 10 };

bool recipe_inputs_apply(const task *t, const lathe_model *model, json_object *input) {
    if (!t->embed || t->unframed || !json_object_is_type(input, json_type_string)) return false;
    lathe_recipe recipe = {.size = sizeof recipe};
    lathe_model_recipe(model, &recipe);
    return t->query || t->prompt_name || t->instruction || t->most_input_tokens ||
           recipe.is_encoder || recipe.default_prompt_name;
}

static lathe_status make_input(prompt *out, const task *t, const lathe_model *model,
                               json_object *input, lathe_error *error) {
    lathe_input_options options = {.size = sizeof options,
                                   .prompt_name = t->prompt_name,
                                   .prompt = t->instruction,
                                   .max_tokens = t->most_input_tokens,
                                   .truncate = t->truncate};
    const char *text = json_object_get_string(input);
    size_t length = (size_t)json_object_get_string_len(input);
    if (!t->query) return lathe_embed_input(model, text, length, &options, &out->input, error);
    return lathe_rerank_input(model, json_object_get_string(t->query),
                              (size_t)json_object_get_string_len(t->query), text, length, &options,
                              &out->input, error);
}

typedef struct preparation {
    prompt *prompts;
    const task *task;
    const lathe_model *model;
    atomic_bool has_failed;
} preparation;

static void prepare_one(void *context, int64_t index, int thread) {
    (void)thread;
    preparation *p = context;
    json_object *input = task_prompts(p->task)[index];
    if (!p->has_failed && recipe_inputs_apply(p->task, p->model, input) &&
        make_input(&p->prompts[index], p->task, p->model, input, NULL) != LATHE_OK)
        p->has_failed = true;
}

void recipe_inputs_prepare(prompt *prompts, const task *t, const lathe_model *model) {
    size_t count = task_prompt_count(t), bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += (size_t)json_object_get_string_len(task_prompts(t)[i]);
    int threads = lathe_model_describe(model)->threads;
    thread_pool *pool;
    if (count < 2 || bytes < BYTES_WORTH_THREADS || threads < 2 ||
        thread_pool_create(threads, &pool, NULL) != LATHE_OK)
        return;
    thread_pool_run(pool, (int64_t)count, prepare_one, &(preparation){prompts, t, model, false});
    thread_pool_free(pool);
}

bool recipe_inputs_build(prompt *out, const task *t, const lathe_model *model, json_object *input,
                         const char *field, problem *p) {
    lathe_error error;
    if (!out->input && make_input(out, t, model, input, &error) != LATHE_OK) {
        bool is_of_prompt = t->prompt_name && strstr(error.message, "prompt named");
        return problem_from_error(p, is_of_prompt ? "prompt_name" : field, &error);
    }
    return out->input->count || problem_set(p, STATUS_BAD_REQUEST, field, "is empty");
}
