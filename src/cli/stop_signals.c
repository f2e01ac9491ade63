#include "cli/stop_signals.h"

#include <signal.h>
#include <stddef.h>

#include "base/common.h"

static const int NUMBERS[] = {SIGINT, SIGTERM, SIGHUP};
static struct sigaction earlier[COUNT_OF(NUMBERS)];
static volatile sig_atomic_t noted;

static void note(int number) { noted = number; }

void stop_signals_hold(void) {
    const struct sigaction noting = {.sa_handler = note, .sa_flags = SA_RESETHAND};
    noted = 0;
    for (size_t i = 0; i < COUNT_OF(NUMBERS); i++) {
        sigaction(NUMBERS[i], NULL, &earlier[i]);
        bool is_ignored = earlier[i].sa_handler == SIG_IGN; /* as under nohup */
        if (!is_ignored) sigaction(NUMBERS[i], &noting, NULL);
    }
}

bool stop_signal_has_come(void) { return noted != 0; }

void stop_signals_release(bool obeys) {
    for (size_t i = 0; i < COUNT_OF(NUMBERS); i++) sigaction(NUMBERS[i], &earlier[i], NULL);
    if (noted && obeys) raise(noted);
    noted = 0;
}
