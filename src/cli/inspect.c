/* lathe inspect: what a model is, and what it needs. */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "cli/cli.h"
#include "cli/progress.h"

static int64_t integer(const json_object *object, const char *key) {
    return json_get_integer(object, key, 0);
}

static size_text size_of(const json_object *object, const char *key) {
    return progress_format_size(json_get_number(object, key, 0));
}

static void print_count(double count) {
    static const char *const units[] = {"", " thousand", " million", " billion", " trillion"};
    size_t unit = 0;
    for (; count >= 999.5 && unit + 1 < COUNT_OF(units); unit++) count /= 1000;
    printf("%.3g%s", count, units[unit]);
}

static void print_part(const json_object *part) {
    int64_t window = integer(part, "window");
    if (integer(part, "experts")) {
        printf("experts        %" PRId64 " of %" PRId64 " for each token, of width %" PRId64,
               integer(part, "chosen"), integer(part, "experts"), integer(part, "feed_forward"));
    } else if (integer(part, "latent_size")) {
        printf("attention      %" PRId64 " heads on one latent of %" PRId64
               " and a rotary key of %" PRId64,
               integer(part, "heads"), integer(part, "latent_size"), integer(part, "rotary_size"));
    } else if (integer(part, "key_size")) {
        printf("recurrent      %" PRId64 " heads with a state of %" PRId64 " by %" PRId64,
               integer(part, "heads"), integer(part, "key_size"), integer(part, "value_size"));
    } else {
        printf("attention      %" PRId64 " heads of size %" PRId64 " (%" PRId64
               " for keys and values%s)",
               integer(part, "heads"), integer(part, "head_size"), integer(part, "kv_heads"),
               json_get_bool(part, "borrows_cache", false) ? ", borrowed" : "");
    }
    if (window) printf(", window %" PRId64, window);
    printf(", in %" PRId64 " layer%s\n", integer(part, "layers"),
           integer(part, "layers") == 1 ? "" : "s");
}

static void print_shape(const json_object *report) {
    printf("family         %s (%s, %s)\n", json_get_string(report, "family", ""),
           json_get_string(report, "format", ""), json_get_string(report, "quantization", ""));
    double parameters = json_get_number(report, "parameters", 0);
    double idle = json_get_number(report, "idle_parameters", 0);
    printf("parameters     ");
    print_count(parameters);
    if (idle > 0) {
        printf(", of which a token uses ");
        print_count(parameters - idle);
    }
    printf("\nlayers         %" PRId64 "\n", integer(report, "layers"));
    printf("width          %" PRId64, integer(report, "width"));
    if (integer(report, "feed_forward"))
        printf(" (feed-forward %" PRId64 ")", integer(report, "feed_forward"));
    putchar('\n');
    const json_object *design = json_get_array(report, "design");
    for (size_t i = 0; i < json_length(design); i++)
        print_part(json_object_array_get_idx(design, i));
    printf("vocabulary     %" PRId64 "\n", integer(report, "vocabulary"));
    printf("context        %" PRId64 "\n", integer(report, "context"));
}

static void print_needs(const json_object *report) {
    const json_object *sampling = json_get_object(report, "sampling");
    printf("chat template  %s\n", json_get_bool(report, "has_chat_template", false) ? "yes" : "no");
    printf("sampling       temperature %g, top-k %" PRId64
           ", top-p %g, min-p %g, repeat penalty %g\n",
           json_get_number(sampling, "temperature", 0), integer(sampling, "top_k"),
           json_get_number(sampling, "top_p", 0), json_get_number(sampling, "min_p", 0),
           json_get_number(sampling, "repeat_penalty", 0));
    printf("memory         %s with a full context (weights %s, cache %s a token",
           size_of(report, "memory_bytes").text, size_of(report, "weight_bytes").text,
           size_of(report, "kv_bytes_per_token").text);
    if (integer(report, "sequence_bytes"))
        printf(" and %s a sequence", size_of(report, "sequence_bytes").text);
    printf(")\nreads          %s of weights for each token\n",
           size_of(report, "bytes_per_token").text);
    const json_object *types = json_get_array(report, "types");
    for (size_t i = 0; i < json_length(types); i++) {
        const json_object *type = json_object_array_get_idx(types, i);
        printf("%-14s %-5s %4" PRId64 " tensors %8s\n", i ? "" : "types",
               json_get_string(type, "type", ""), integer(type, "tensors"),
               size_of(type, "bytes").text);
    }
}

static void print_op(const json_object *op, size_t index) {
    char layer[24] = "-", fused[24] = "";
    if (integer(op, "layer") >= 0) snprintf(layer, sizeof layer, "%" PRId64, integer(op, "layer"));
    if (integer(op, "kernel") != (int64_t)index)
        snprintf(fused, sizeof fused, "%" PRId64, integer(op, "kernel"));
    printf("%5zu %5s  %-16s %6" PRId64 " %10s", index, layer, json_get_string(op, "op", ""),
           integer(op, "width"), fused);
    const json_object *weights = json_get_array(op, "weights");
    for (size_t i = 0; i < json_length(weights); i++) {
        const json_object *weight = json_object_array_get_idx(weights, i);
        fputs(i ? ", " : "  ", stdout);
        cli_write_string(stdout, json_get_string(weight, "name", ""));
        printf(" (%s)", json_get_string(weight, "type", ""));
    }
    putchar('\n');
}

static lathe_status print_report(const char *text, lathe_error *error) {
    json_object *report;
    TRY(json_parse_text(text, strlen(text), &report, error));
    print_shape(report);
    print_needs(report);
    const json_object *plan = json_get_array(report, "plan");
    if (plan)
        printf("\nplan on %s\nindex layer  op                width fused with  weights\n",
               json_get_string(report, "device", ""));
    for (size_t i = 0; i < json_length(plan); i++) print_op(json_object_array_get_idx(plan, i), i);
    json_object_put(report);
    return LATHE_OK;
}

typedef struct inspect_settings {
    bool json, plan;
} inspect_settings;

static lathe_status inspect(cli_model *model, char **operands, const void *context,
                            lathe_error *error) {
    (void)operands;
    const inspect_settings *settings = context;
    const lathe_model_files *previewed = model->preview.files;
    if (previewed && settings->plan)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "--plan needs the weights; `lathe pull` the model first");
    char *report;
    TRY(lathe_inspect_files(previewed ? previewed : model->stored.files, &model->options,
                            settings->plan ? LATHE_INSPECT_PLAN : 0, &report, error));
    hub_preview_close(&model->preview); /* now, as a closed pipe would end the program */
    if (settings->json) {
        cli_write_string(stdout, report);
        putchar('\n');
    }
    lathe_status status = settings->json ? LATHE_OK : print_report(report, error);
    lathe_free(report);
    return status;
}

int command_inspect(int argc, char **argv) {
    inspect_settings settings = {0};
    const cli_option options[] = {
        {"json", NULL, "print a JSON object, with the metadata and every tensor",
         .flag = &settings.json},
        {"plan", NULL, "also prepare the model, and list its ops as they were fused",
         .flag = &settings.plan},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "MODEL",
        .summary = "Shows a model's family, shapes and types, and the memory that it needs.\n"
                   "A name that is not stored is read from its hub, without its weights.",
        .options = options,
        .previews = true,
    };
    return cli_model_command(syntax, argc, argv, inspect, &settings);
}
