/* Reasoning's switch and effort, in the words that a template takes. */
#pragma once

#include "text/chat/template.h"

/* From least to most. */
typedef enum effort_level {
    EFFORT_NONE,
    EFFORT_MINIMAL,
    EFFORT_LOW,
    EFFORT_MEDIUM,
    EFFORT_HIGH,
    EFFORT_XHIGH,
    EFFORT_MAX,
    EFFORT_COUNT,
} effort_level;

extern const char *const EFFORT_WORDS[EFFORT_COUNT];

/* Low, medium and high, and any other word that the template spells. Many print whatever they are
 * given, but their models know only those three. */
bool effort_may_be_known(const char *source, effort_level level);

/* Templates heed either "enable_thinking" or "reasoning_effort", so each stands in for the other.
 * An effort that the template does not take becomes the nearest that it does. */
lathe_status effort_fit(chat_rendering *rendering, lathe_error *error);
