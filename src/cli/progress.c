#include "cli/progress.h"

#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "base/common.h"
#include "hub/hub.h"

enum { BAR_WIDTH = 20 };

typedef struct progress_bar {
    bool on_terminal;
    bool line_open; /* the cursor is on a bar that will be drawn again */
    hub_stage stage;
    double stage_began, last_drawn;
    uint64_t bytes_at_start; /* of this stage, so that a resumed file's rate is true */
} progress_bar;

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

static void describe_pace(const progress_bar *bar, const hub_progress *progress, char *text,
                          size_t size) {
    double seconds = seconds_now() - bar->stage_began;
    if (progress->stage == HUB_STAGE_CHECKING) {
        snprintf(text, size, "checking");
    } else if (seconds > 0.5 && progress->completed > bar->bytes_at_start) {
        double rate = (double)(progress->completed - bar->bytes_at_start) / seconds;
        long left = (long)((double)(progress->total - progress->completed) / rate);
        snprintf(text, size, "%s/s %ld:%02ld", progress_format_size(rate).text, left / 60,
                 left % 60);
    }
}

static void draw(progress_bar *bar, const hub_progress *progress) {
    double share = progress->total ? (double)progress->completed / (double)progress->total : 1;
    char cells[BAR_WIDTH + 1] = {0}, pace[48] = "", line[256];
    for (int i = 0; i < BAR_WIDTH; i++) cells[i] = i < (int)(share * BAR_WIDTH) ? '=' : ' ';
    describe_pace(bar, progress, pace, sizeof pace);
    int columns = terminal_columns() - 1; /* a line that wrapped could not be drawn over */
    int name_width = (int)min64(max64(columns - 60, 8), 48);
    snprintf(line, sizeof line, "%-*.*s [%s] %3d%% of %s  %s", name_width, name_width,
             progress->file, cells, (int)(100 * share),
             progress_format_size((double)progress->total).text, pace);
    fprintf(stderr, "\r%.*s\033[K", columns, line);
    bar->line_open = true;
    bar->last_drawn = seconds_now();
}

static void erase(progress_bar *bar) {
    if (bar->line_open) fputs("\r\033[K", stderr);
    bar->line_open = false;
}

static bool show_progress(void *context, const hub_progress *progress) {
    progress_bar *bar = context;
    bool new_stage = progress->stage != bar->stage;
    if (new_stage) {
        bar->stage = progress->stage;
        bar->stage_began = seconds_now();
        bar->bytes_at_start = progress->completed;
    }
    size_text total = progress_format_size((double)progress->total);
    if (progress->stage == HUB_STAGE_WAITING && new_stage) {
        fputs("waiting for another pull of the same model\n", stderr);
    } else if (progress->stage == HUB_STAGE_FILE_DONE) {
        erase(bar);
        fprintf(stderr, "%s: %s, digest checked\n", progress->file, total.text);
    } else if (progress->stage == HUB_STAGE_DOWNLOADING || progress->stage == HUB_STAGE_CHECKING) {
        if (bar->on_terminal && (new_stage || seconds_now() - bar->last_drawn > 0.1))
            draw(bar, progress);
    }
    return true;
}

lathe_status progress_pull(const char *name, lathe_error *error) {
    progress_bar bar = {.on_terminal = isatty(STDERR_FILENO)};
    lathe_status status = hub_pull(name, show_progress, &bar, error);
    erase(&bar);
    return status;
}
