/* lathe convert: writes a model in another format or type. */
#include <stdio.h>

#include "base/common.h"
#include "cli/cli.h"
#include "cli/progress.h"
#include "cli/stop_signals.h"

typedef struct display {
    const char *name;
    progress_bar bar;
    uint64_t bytes;
} display;

static bool show_progress(void *context, uint64_t done, uint64_t total) {
    display *shown = context;
    shown->bytes = total;
    progress_show(&shown->bar, shown->name, done, total);
    return !stop_signal_has_come();
}

static void show_line(void *context, bool is_warning, const char *line) {
    progress_erase(&((display *)context)->bar);
    cli_log(NULL, is_warning, line);
}

int command_convert(int argc, char **argv) {
    display shown = {0};
    lathe_convert_options options = {
        .size = sizeof options, .progress = show_progress, .log = show_line, .context = &shown};
    int64_t threads = 0;
    const cli_option flags[] = {
        {"type", "T", "f32, f16, bf16, q8_0, q6_k, q5_k_m, q4_k_m or q4_0 (default: as in IN)",
         .text = &options.type,
         .choices = (const char *[]){"f32", "f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m",
                                     "q4_0", NULL}},
        {"portable", NULL, "keep an .apr file to the types that the format's other readers take",
         .flag = &options.portable},
        {"force", NULL, "replace OUT if it exists", .flag = &options.replace},
        {"threads", "N", "CPU threads (default: one for each core)", .integer = &threads,
         .minimum = 1, .maximum = 1024},
        {0},
    };
    const cli_syntax syntax = {
        .operands = "IN OUT",
        .summary =
            "Writes a model in another format or type. IN is a file, a folder or a hub name.\n"
            "OUT ends with .gguf or .apr, or names a folder for safetensors.",
        .options = flags,
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;
    options.threads = (int32_t)threads;
    shown.name = arguments.operands[1];

    lathe_error error;
    hub_model model;
    if (cli_find_model(arguments.operands[0], true, &model, &error) != LATHE_OK)
        return cli_fail(&error);
    stop_signals_hold();
    double start = seconds_now();
    shown.bar = progress_start();
    lathe_status status = lathe_convert_files(model.files, shown.name, &options, &error);
    progress_erase(&shown.bar);
    hub_model_free(&model);
    stop_signals_release(status != LATHE_OK);
    if (status == LATHE_ERROR_ARGUMENT) return cli_usage_error("convert", "%s", error.message);
    if (status != LATHE_OK) return cli_fail(&error);
    cli_note("wrote %s: %s of weights in %.1f s", shown.name,
             progress_format_size((double)shown.bytes).text, seconds_now() - start);
    return EXIT_SUCCESS;
}
