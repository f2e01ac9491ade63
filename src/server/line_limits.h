/* How an editor keeps a completion short: llama-server's "n_indent" and "t_max_predict_ms". */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* 0 is off. */
typedef struct line_limits {
    int least_indent; /* a later line with less ends the reply, after its indentation */
    double seconds;   /* of generation, after which the next newline ends it */
} line_limits;

/* One reply's. Starts as {0}. */
typedef struct line_state {
    bool in_indent;
    int indent;
} line_state;

/* Follows more of the reply's text. If the reply ends within it, cuts `*length` and returns true.
 */
static inline bool line_limits_end(const line_limits *limits, line_state *line, const char *text,
                                   size_t *length, double seconds) {
    bool is_late = limits->seconds > 0 && seconds > limits->seconds;
    for (size_t i = 0; i < *length; i++) {
        if (line->in_indent && (text[i] == ' ' || text[i] == '\t')) {
            line->indent++;
            continue;
        }
        bool is_outdented = line->in_indent && line->indent < limits->least_indent;
        if (is_outdented || (is_late && text[i] == '\n')) {
            *length = i + !is_outdented;
            return true;
        }
        *line = (line_state){.in_indent = text[i] == '\n'};
    }
    return false;
}
