#include "text/chat/effort.h"

#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "base/json_edit.h"
#include "text/chat/capabilities.h"

const char *const EFFORT_WORDS[EFFORT_COUNT] = {"none", "minimal", "low", "medium",
                                                "high", "xhigh",   "max"};

bool effort_may_be_known(const char *source, effort_level level) {
    if (level >= EFFORT_LOW && level <= EFFORT_HIGH) return true;
    for (const char *quote = "'\""; *quote; quote++) {
        char quoted[16];
        snprintf(quoted, sizeof quoted, "%c%s%c", *quote, EFFORT_WORDS[level], *quote);
        if (strstr(source, quoted)) return true;
    }
    return false;
}

/* Of two that are as near, the greater. No effort becomes none. */
static effort_level nearest(const bool taken[EFFORT_COUNT], int wanted) {
    if (taken[wanted]) return wanted;
    for (int distance = 1; distance < EFFORT_COUNT; distance++) {
        if (wanted + distance < EFFORT_COUNT && taken[wanted + distance]) return wanted + distance;
        if (wanted - distance > EFFORT_NONE && taken[wanted - distance]) return wanted - distance;
    }
    return wanted;
}

lathe_status effort_fit(chat_rendering *rendering, lathe_error *error) {
    json_object *variables = rendering->variables;
    const char *word = json_get_string(variables, "reasoning_effort", NULL);
    bool is_on = json_get_bool(variables, "enable_thinking", !word || strcmp(word, "none") != 0);
    if (word && !json_get(variables, "enable_thinking"))
        TRY(json_edit_set(variables, "enable_thinking", json_object_new_boolean(is_on), error));
    /* Muse's name for the effort. */
    if ((word || !is_on) && !json_get(variables, "reasoning_strength") &&
        strstr(rendering->source, "reasoning_strength"))
        TRY(json_edit_set(variables, "reasoning_strength",
                          json_object_new_string(is_on && word ? word : "none"), error));
    if (!word && (is_on || strstr(rendering->source, "enable_thinking"))) return LATHE_OK;

    effort_level wanted = EFFORT_NONE;
    while (word && wanted < EFFORT_COUNT && strcmp(word, EFFORT_WORDS[wanted]) != 0) wanted++;
    if (wanted == EFFORT_COUNT) return LATHE_OK; /* a word of the template's own */
    template_capabilities capabilities;
    TRY(chat_capabilities_of(rendering, &capabilities, error));
    word = EFFORT_WORDS[nearest(capabilities.takes_effort, wanted)];
    return json_edit_set(variables, "reasoning_effort", json_object_new_string(word), error);
}
