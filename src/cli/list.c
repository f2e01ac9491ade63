/* lathe list: the models that can be run by name. */
#include <stdio.h>
#include <string.h>

#include "base/common.h"
#include "cli/cli.h"
#include "cli/progress.h"

static void print_table(const hub_entry *entries, size_t count) {
    int width = 4;
    for (size_t i = 0; i < count; i++) width = (int)max64(width, (int64_t)strlen(entries[i].name));
    printf("%-*s  %-12s  %7s  %-16s  %s\n", width, "NAME", "DIGEST", "SIZE", "MODIFIED", "STORE");
    for (const hub_entry *entry = entries; entry < entries + count; entry++) {
        char modified[32] = "";
        struct tm local;
        if (localtime_r(&entry->modified, &local))
            strftime(modified, sizeof modified, "%Y-%m-%d %H:%M", &local);
        printf("%-*s  %.12s  %7s  %-16s  %s\n", width, entry->name, entry->digest,
               progress_format_size((double)entry->bytes).text, modified,
               entry->in_ollama_store ? "ollama" : "lathe");
    }
}

int command_list(int argc, char **argv) {
    const cli_syntax syntax = {.operands = "",
                               .summary = "Lists the models in lathe's store and in Ollama's."};
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    hub_entry *entries;
    size_t count;
    lathe_error error;
    if (hub_list(&entries, &count, &error) != LATHE_OK) return cli_fail(&error);
    if (count)
        print_table(entries, count);
    else
        cli_note("no models yet; try `lathe pull HuggingFaceTB/SmolLM2-135M-Instruct`");
    free(entries);
    return EXIT_SUCCESS;
}
