/* The form is that in which Qwen2.5-Coder was trained on repositories (arXiv 2409.12186):
 *
 *     <|repo_name|>NAME\n <|file_sep|>FILE\nTEXT ... <|file_sep|>FILE\n <|fim_prefix|>... */
#include "server/infill_files.h"

#include <string.h>

#include "base/common.h"

enum { NO_MARKER = -1 };

typedef struct file_writer {
    const lathe_tokenizer *tokenizer;
    lathe_token separator;
    problem *problem;
} file_writer;

static void append_text(const file_writer *w, buffer *out, const char *text, unsigned flags) {
    lathe_token *tokens;
    size_t count;
    lathe_error error;
    if (lathe_tokenize(w->tokenizer, text, strlen(text), flags, &tokens, &count, &error) !=
        LATHE_OK) {
        problem_from_error(w->problem, "input_extra", &error);
        return;
    }
    if (count) buffer_append(out, tokens, count * sizeof *tokens);
    lathe_free(tokens);
}

/* The first of the spellings that is one token. */
static lathe_token find_marker(const file_writer *w, const char *const *spellings) {
    lathe_token marker = NO_MARKER;
    for (; *spellings && marker == NO_MARKER; spellings++) {
        buffer tokens = {0};
        append_text(w, &tokens, *spellings, LATHE_TOKENIZE_CONTROL);
        if (tokens.failed) problem_out_of_memory(w->problem);
        if (tokens.length == sizeof marker) memcpy(&marker, tokens.data, sizeof marker);
        buffer_free(&tokens);
    }
    return marker;
}

static void append_heading(const file_writer *w, buffer *out, lathe_token marker,
                           const char *name) {
    if (marker == NO_MARKER) return;
    buffer line = {0};
    buffer_printf(&line, "%s\n", name);
    buffer_append(out, &marker, sizeof marker);
    if (!line.failed) append_text(w, out, line.data, 0);
    out->failed |= line.failed;
    buffer_free(&line);
}

static void append_file(const file_writer *w, buffer *out, json_object *file) {
    append_heading(w, out, w->separator, json_get_string(file, "filename", "tmp"));
    if (w->separator == NO_MARKER) append_text(w, out, "\n\n--- snippet ---\n\n", 0);
    append_text(w, out, json_get_string(file, "text", ""), 0);
}

/* The index of the oldest file from which on they all fit. */
static size_t first_to_fit(const file_writer *w, json_object *files, int64_t room) {
    size_t first = json_length(files);
    for (; first > 0; first--) {
        json_object *file = json_object_array_get_idx(files, first - 1);
        const char *text = json_get_string(file, "text", "");
        size_t most = 2 * (size_t)max64(room, 1);
        if (prompt_count_roughly(w->tokenizer, text, strlen(text), most) >= most) break;
        buffer tokens = {0};
        append_file(w, &tokens, file);
        if (tokens.failed) problem_out_of_memory(w->problem);
        room -= (int64_t)(tokens.length / sizeof(lathe_token));
        buffer_free(&tokens);
        if (room < 0) break;
    }
    return first;
}

bool infill_files_add(prompt *built, const task *t, const lathe_model *model, long long *dropped,
                      problem *p) {
    static const char *const PROJECT[] = {"<|repo_name|>", "<|fim_repo|>", "<reponame>", NULL};
    static const char *const SEPARATOR[] = {"<|file_sep|>", NULL};
    file_writer w = {.tokenizer = lathe_model_tokenizer(model), .problem = p};
    w.separator = find_marker(&w, SEPARATOR);
    buffer whole = {0}, rest = {0};
    append_text(&w, &whole, "", LATHE_TOKENIZE_START);
    size_t start = (size_t)min64((int64_t)whole.length, (int64_t)built->tokens.length); /* a BOS */
    append_heading(&w, &whole, find_marker(&w, PROJECT), "myproject");
    append_heading(&w, &rest, w.separator, "filename");
    buffer_append(&rest, built->tokens.data + start, built->tokens.length - start);

    int64_t taken = (int64_t)((whole.length + rest.length) / sizeof(lathe_token));
    size_t first = first_to_fit(&w, t->infill_files, prompt_budget(t, model) - taken);
    for (size_t i = first; i < json_length(t->infill_files); i++)
        append_file(&w, &whole, json_object_array_get_idx(t->infill_files, i));
    *dropped = (long long)first;
    if (whole.failed || rest.failed) problem_out_of_memory(p);
    buffer_append(&whole, rest.data, rest.length);
    buffer_free(&rest);
    buffer_free(&built->tokens);
    built->tokens = whole;
    return !p->status && (!whole.failed || problem_out_of_memory(p));
}
