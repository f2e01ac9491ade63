/* Judging the cost of untrusted JSON before it is parsed. json-c takes about 800 bytes for each
 * object and 100 for any other value, so a limit on the text's length bounds too little. */
#pragma once

#include <stddef.h>

typedef struct json_counts {
    size_t objects, arrays, commas, members;
} json_counts;

static inline json_counts json_count(const char *text, size_t length) {
    json_counts seen = {0};
    char quote = 0; /* that opened the present string; json-c takes either kind */
    for (size_t at = 0; at < length; at++) {
        char byte = text[at];
        if (quote) {
            at += byte == '\\';
            if (byte == quote) quote = 0;
        } else if (byte == '"' || byte == '\'') {
            quote = byte;
        } else {
            seen.objects += byte == '{';
            seen.arrays += byte == '[';
            seen.commas += byte == ',';
            seen.members += byte == ':';
        }
    }
    return seen;
}
