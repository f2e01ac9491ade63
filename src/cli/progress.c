#include "cli/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/common.h"
#include "cli/cli.h"
#include "cli/stop_signals.h"
#include "hub/create.h"
#include "hub/hub.h"

enum { BAR_WIDTH = 20 };

size_text progress_format_size(double bytes) {
    static const char *const units[] = {"B", "kB", "MB", "GB", "TB", "PB", "EB"};
    size_t unit = 0;
    for (; bytes >= 999.5 && unit + 1 < COUNT_OF(units); unit++) bytes /= 1000;
    size_text size;
    snprintf(size.text, sizeof size.text, "%.*f %s", unit && bytes < 9.95, bytes, units[unit]);
    return size;
}

static int terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void describe_pace(const progress_bar *bar, uint64_t done, uint64_t total, char *text,
                          size_t size) {
    double seconds = seconds_now() - bar->began;
    if (bar->activity) {
        snprintf(text, size, "%s", bar->activity);
    } else if (seconds > 0.5 && done > bar->bytes_at_start) {
        double rate = (double)(done - bar->bytes_at_start) / seconds;
        long left = (long)((double)(total - done) / rate);
        snprintf(text, size, "%s/s %ld:%02ld", progress_format_size(rate).text, left / 60,
                 left % 60);
    }
}

progress_bar progress_start(void) {
    return (progress_bar){.on_terminal = isatty(STDERR_FILENO), .began = seconds_now()};
}

void progress_show(progress_bar *bar, const char *name, uint64_t done, uint64_t total) {
    if (!bar->on_terminal || seconds_now() - bar->last_drawn <= 0.1) return;
    double share = total ? (double)done / (double)total : 1;
    char cells[BAR_WIDTH + 1] = {0}, pace[48] = "", line[256];
    for (int i = 0; i < BAR_WIDTH; i++) cells[i] = i < (int)(share * BAR_WIDTH) ? '=' : ' ';
    describe_pace(bar, done, total, pace, sizeof pace);
    int columns = terminal_columns() - 1; /* a line that wrapped could not be drawn over */
    int name_width = (int)min64(max64(columns - 60, 8), 48);
    snprintf(line, sizeof line, "%-*.*s [%s] %3d%% of %s  %s", name_width, name_width, name, cells,
             (int)(100 * share), progress_format_size((double)total).text, pace);
    fputc('\r', stderr);
    cli_write_text(stderr, line, strnlen(line, (size_t)columns));
    fputs("\033[K", stderr);
    bar->line_open = true;
    bar->last_drawn = seconds_now();
}

void progress_show_count(progress_bar *bar, const char *name, uint64_t done, uint64_t total) {
    if (total) {
        progress_show(bar, name, done, total);
    } else if (bar->on_terminal && seconds_now() - bar->last_drawn > 0.1) {
        fprintf(stderr, "\r%s\033[K", name);
        bar->line_open = true;
        bar->last_drawn = seconds_now();
    }
}

void progress_erase(progress_bar *bar) {
    if (bar->line_open) fputs("\r\033[K", stderr);
    bar->line_open = false;
}

static bool show_warning(progress_bar *bar, const hub_progress *progress) {
    progress_erase(bar);
    cli_note("warning: %s", progress->warning);
    return true;
}

typedef struct pull_display {
    progress_bar bar;
    hub_stage stage;
} pull_display;

static bool show_progress(void *context, const hub_progress *progress) {
    pull_display *shown = context;
    progress_bar *bar = &shown->bar;
    if (progress->stage == HUB_STAGE_WARNING) return show_warning(bar, progress);
    bool new_stage = progress->stage != shown->stage;
    if (new_stage) {
        shown->stage = progress->stage;
        bar->began = seconds_now();
        bar->last_drawn = 0;
        bar->activity = progress->stage == HUB_STAGE_CHECKING ? "checking" : NULL;
        bar->bytes_at_start = progress->completed;
    }
    size_text total = progress_format_size((double)progress->total);
    if (progress->stage == HUB_STAGE_WAITING && new_stage) {
        fputs("waiting for another pull of the same model\n", stderr);
    } else if (progress->stage == HUB_STAGE_FILE_DONE) {
        progress_erase(bar);
        cli_write_string(stderr, progress->file);
        fprintf(stderr, ": %s, digest checked\n", total.text);
    } else if (progress->stage == HUB_STAGE_DOWNLOADING || progress->stage == HUB_STAGE_CHECKING) {
        progress_show(bar, progress->file, progress->completed, progress->total);
    }
    return !stop_signal_has_come();
}

lathe_status progress_pull(const char *name, bool force, lathe_error *error) {
    pull_display shown = {.bar = progress_start()};
    stop_signals_hold();
    lathe_status status = hub_pull(name, force, show_progress, &shown, error);
    progress_erase(&shown.bar);
    stop_signals_release(true);
    return status;
}

lathe_status progress_preview(const char *name, hub_preview *preview, lathe_error *error) {
    pull_display shown = {.bar = progress_start()};
    stop_signals_hold();
    lathe_status status = hub_preview_open(name, show_progress, &shown, preview, error);
    if (stop_signal_has_come()) hub_preview_close(preview);
    stop_signals_release(true);
    return status;
}

bool progress_report_creation(void *context, const hub_progress *progress) {
    progress_bar *bar = context;
    if (progress->stage == HUB_STAGE_WARNING) return show_warning(bar, progress);
    bar->activity = "";
    progress_show(bar, progress->file, progress->completed, progress->total);
    return true;
}

lathe_status progress_create(const char *name, const hub_model *base, json_object *recipe,
                             lathe_error *error) {
    progress_bar bar = progress_start();
    hub_listener listener = {progress_report_creation, &bar};
    lathe_status status = hub_check_name(name, error);
    if (status == LATHE_OK) status = hub_start_from(base, recipe, listener, error);
    if (status == LATHE_OK) status = hub_create(name, recipe, listener, error);
    if (status != LATHE_OK) hub_discard_imports(recipe);
    progress_erase(&bar);
    return status;
}
