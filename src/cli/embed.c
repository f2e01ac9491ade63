/* lathe embed: a vector for each line of a file. */
#include "base/error.h"
#include "base/vectors.h"
#include "cli/corpus.h"
#include "server/json_writer.h"

typedef struct embed_settings {
    corpus_settings corpus;
    int64_t dimensions;
    bool normalize;
} embed_settings;

static lathe_status write_vector(void *context, const corpus_item *item, results *out,
                                 lathe_error *error) {
    const bool *is_cut = context;
    buffer vector = {0}, line = {0};
    buffer_append(&vector, item->event->embedding, (size_t)out->columns * sizeof(float));
    if (*is_cut && !vector.failed) vector_normalise((float *)vector.data, out->columns);
    if (!out->is_npy) {
        corpus_write_opening(&line, item);
        json_write(&line, "'embedding':");
        json_write_floats(&line, &vector);
        json_write(&line, "}\n");
    }
    const buffer *row = out->is_npy ? &vector : &line;
    lathe_status status = vector.failed || line.failed
                              ? FAIL_MEMORY(error)
                              : results_add_row(out, row->data, row->length, error);
    buffer_free(&vector);
    buffer_free(&line);
    return status;
}

static lathe_status embed(cli_model *model, char **operands, const void *context,
                          lathe_error *error) {
    const embed_settings *s = context;
    bool is_cut = s->dimensions > 0;
    corpus_job job = {.settings = &s->corpus,
                      .path = operands[0],
                      .dimensions = s->dimensions,
                      .unit_length = s->normalize,
                      .take = write_vector,
                      .context = &is_cut};
    return corpus_run(model, &job, error);
}

int command_embed(int argc, char **argv) {
    embed_settings settings = {0};
    cli_option options[] = {
        [CORPUS_OPTION_COUNT] = {"dimensions", "N",
                                 "keep the first N values, scaled to unit length",
                                 .integer = &settings.dimensions, .minimum = 1,
                                 .maximum = INT32_MAX},
        {"normalize", NULL, "scale to unit length, even if the model does not",
         .flag = &settings.normalize},
        {0},
    };
    corpus_list_options(&settings.corpus, options);
    cli_syntax syntax = {.operands = "MODEL [FILE]",
                         .summary =
                             "Embeds each line of FILE, or of standard input: plain text, or JSON.",
                         .options = options,
                         .pulls = true};
    return cli_model_command(syntax, argc, argv, embed, &settings);
}
