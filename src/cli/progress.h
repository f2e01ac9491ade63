/* Showing how far a download or a conversion has come. */
#pragma once

#include "hub/hub.h"

typedef struct size_text {
    char text[16];
} size_text;

/* In decimal units, as the hubs give them: "269 MB". */
size_text progress_format_size(double bytes);

/* Drawn only if standard error is a terminal. */
typedef struct progress_bar {
    bool on_terminal;
    bool line_open; /* the cursor is on a bar that will be drawn again */
    double began, last_drawn;
    uint64_t bytes_at_start; /* so that a resumed file's rate is true */
    const char *activity;    /* shown in place of the rate; or NULL */
} progress_bar;

progress_bar progress_start(void);
void progress_show(progress_bar *bar, const char *name, uint64_t done, uint64_t total);
/* The same, but with only `name` where the total is 0, as it is for a pipe. */
void progress_show_count(progress_bar *bar, const char *name, uint64_t done, uint64_t total);
void progress_erase(progress_bar *bar);

/* hub_pull, with a bar when standard error is a terminal and a line for each file otherwise. */
lathe_status progress_pull(const char *name, bool force, lathe_error *error);
/* hub_preview_open, with its warnings on standard error. */
lathe_status progress_preview(const char *name, hub_preview *preview, lathe_error *error);
/* For a hub_listener of hub_create, whose context is a progress_bar. */
bool progress_report_creation(void *bar, const hub_progress *progress);
/* hub_create, with a bar, of a recipe that starts from `base`. */
lathe_status progress_create(const char *name, const hub_model *base, json_object *recipe,
                             lathe_error *error);
