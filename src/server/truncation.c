/* Dropping one turn for each that is added would change the prompt's start in every request, and
 * the prefix cache would never hit. So a conversation is cut only at places about half a context
 * apart. They are counted from its start, so every later request finds the same ones. */
#include "server/truncation.h"

#include <string.h>

#include "base/common.h"

enum { TURN_MARKUP_TOKENS = 8 }; /* a guess, which only spaces the cuts */

typedef struct fitting {
    const task *task;
    const lathe_model *model;
    const lathe_model_files *files;
    problem *problem;
    const chat_turn *turns; /* [count] */
    size_t count, last_question;
    int64_t budget; /* tokens */
} fitting;

static bool has_role(const chat_turn *turn, const char *role) { return !strcmp(turn->role, role); }

static bool is_instruction(const chat_turn *turn) {
    return has_role(turn, "system") || has_role(turn, "developer");
}

static bool always_stays(const fitting *f, size_t index) {
    return is_instruction(&f->turns[index]) || index == f->last_question;
}

/* ---- Where it may be cut ---- */

/* Counts no further than `most`. */
static int64_t count_tokens(const fitting *f, const char *text, size_t length, int64_t most) {
    return (int64_t)prompt_count_roughly(lathe_model_tokenizer(f->model), text, length,
                                         (size_t)most);
}

/* Without its reasoning, which most templates drop from earlier turns. */
static int64_t measure_turn(const fitting *f, const chat_turn *turn) {
    int64_t tokens =
        TURN_MARKUP_TOKENS + count_tokens(f, turn->calls.data, turn->calls.length, f->budget);
    const chat_text *parts = (const chat_text *)turn->parts.data;
    for (size_t i = 0; i < turn->parts.length / sizeof *parts && tokens < f->budget; i++)
        tokens += count_tokens(f, parts[i].bytes, parts[i].length, f->budget);
    return tokens;
}

/* Half of what the opening instructions and the tools leave. */
static int64_t measure_stride(const fitting *f) {
    int64_t left = f->budget;
    for (size_t i = 0; i < f->count && is_instruction(&f->turns[i]); i++)
        left -= measure_turn(f, &f->turns[i]);
    const chat_input *chat = &f->task->chat;
    for (size_t i = 0; i < chat_input_function_count(chat) && left > 0; i++) {
        const chat_function *function = &chat_input_functions(chat)[i];
        const char *texts[] = {function->description, json_object_get_string(function->parameters)};
        for (size_t k = 0; k < COUNT_OF(texts); k++)
            if (texts[k]) left -= count_tokens(f, texts[k], strlen(texts[k]), f->budget);
    }
    return max64(left / 2, 1);
}

/* A question starts a turn. An agent may work on its last one for longer than the context, so there
 * each round of calls and results is a turn too. */
static bool starts_turn(const fitting *f, size_t index) {
    if (has_role(&f->turns[index], "user")) return true;
    return index > f->last_question && has_role(&f->turns[index], "assistant") &&
           has_role(&f->turns[index - 1], "tool");
}

/* Lists indexes of the first message to keep, as size_t. The last keeps as few as can be. */
static void list_cuts(const fitting *f, buffer *cuts) {
    int64_t stride = measure_stride(f), passed = 0;
    size_t latest = 0;
    for (size_t i = 0; i < f->count; i++) {
        if (starts_turn(f, i)) latest = i;
        if (latest == i && passed >= stride) {
            buffer_append(cuts, &i, sizeof i);
            passed = 0;
        }
        if (!is_instruction(&f->turns[i])) passed += measure_turn(f, &f->turns[i]);
    }
    buffer_append(cuts, &latest, sizeof latest);
}

/* ---- Trying a cut ---- */

/* Returns whether the prompt from message `first` on is within the budget. */
static bool try_cut(const fitting *f, size_t first, prompt *out, long long *dropped) {
    task shorter = *f->task; /* which borrows all but its list of turns */
    buffer *kept = &shorter.chat.turns;
    *kept = (buffer){0};
    for (size_t i = 0; i < f->count; i++)
        if (i >= first || always_stays(f, i)) buffer_append(kept, &f->turns[i], sizeof *f->turns);
    *dropped = (long long)(f->count - chat_input_count(&shorter.chat));
    buffer_truncate(&out->tokens, 0);
    buffer_truncate(&out->chat, 0);
    bool is_built = (!kept->failed || problem_out_of_memory(f->problem)) &&
                    prompt_write_chat(out, &shorter, f->model, f->files, f->problem) &&
                    !prompt_is_far_too_long(out, &shorter, f->model, NULL) &&
                    prompt_from_messages(out, &shorter, f->model, f->problem);
    buffer_free(kept);
    return is_built && (int64_t)prompt_length(out) <= f->budget;
}

/* Leaves the first cut that fits in `out`, or else the last. Strides of half the budget mean that
 * it is among the last few, so they are tried from the end. */
static void search(const fitting *f, const size_t *cuts, size_t count, prompt *out,
                   long long *dropped) {
    size_t best = count - 1;
    for (size_t step = 1; step > 0 && !f->problem->status;) {
        bool fits = step <= best && try_cut(f, cuts[best - step], out, dropped);
        if (fits) best -= step;
        step = fits ? 2 * step : step / 2;
    }
    if (!f->problem->status) try_cut(f, cuts[best], out, dropped);
}

bool truncation_build_prompt(prompt *out, const task *t, const lathe_model *model,
                             const lathe_model_files *files, long long *dropped, problem *p) {
    fitting f = {.task = t,
                 .model = model,
                 .files = files,
                 .problem = p,
                 .turns = chat_input_turns(&t->chat),
                 .count = chat_input_count(&t->chat),
                 .budget = prompt_budget(t, model)};
    for (size_t i = 0; i < f.count; i++)
        if (has_role(&f.turns[i], "user")) f.last_question = i;
    if (try_cut(&f, 0, out, dropped) || p->status) return !p->status;
    buffer cuts = {0};
    list_cuts(&f, &cuts);
    if (cuts.failed)
        problem_out_of_memory(p);
    else
        search(&f, (const size_t *)cuts.data, cuts.length / sizeof(size_t), out, dropped);
    buffer_free(&cuts);
    return !p->status;
}
