/* Puts off Ctrl-C and its kin, so that work can clear away its temporary files first. */
#pragma once

#include <stdbool.h>

/* From here on, such a signal is only noted. A second one ends the program. */
void stop_signals_hold(void);
bool stop_signal_has_come(void);
/* Restores the earlier handlers, and forgets a noted signal unless `obeys` sends it to them. */
void stop_signals_release(bool obeys);
