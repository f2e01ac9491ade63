#include "engine/stop_strings.h"

#include <string.h>

stop_scan stop_strings_scan(const char *text, size_t length, const char *const *stops,
                            size_t stop_count) {
    size_t held_from = length;
    for (size_t start = 0; start < length; start++) {
        size_t rest = length - start;
        for (size_t i = 0; i < stop_count; i++) {
            if (stops[i][0] != text[start]) continue;
            size_t stop_length = strlen(stops[i]);
            if (memcmp(text + start, stops[i], rest < stop_length ? rest : stop_length) != 0)
                continue;
            if (stop_length <= rest) return (stop_scan){start, stops[i]};
            if (start < held_from) held_from = start;
        }
    }
    return (stop_scan){held_from, NULL};
}
