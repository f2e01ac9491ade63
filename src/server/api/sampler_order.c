#include "server/api/sampler_order.h"

#include <ctype.h>
#include <string.h>

#include "base/common.h"

typedef enum sampler {
    PENALTIES,
    DRY,
    TOP_N_SIGMA,
    TOP_K,
    TYPICAL,
    TOP_P,
    MIN_P,
    XTC,
    TEMPERATURE,
    INFILL,
    SAMPLER_COUNT,
} sampler;

/* In the order that they run. Names are in lower case, without separators. */
static const struct {
    char letter;
    const char *names[3];
    sampling_key keys[3]; /* which turn it on */
    int key_count;
} SAMPLERS[SAMPLER_COUNT] = {
    [PENALTIES] = {'e',
                   {"penalties"},
                   {SAMPLING_REPEAT_PENALTY, SAMPLING_PRESENCE_PENALTY, SAMPLING_FREQUENCY_PENALTY},
                   3},
    [DRY] = {'d', {"dry"}, {SAMPLING_DRY_MULTIPLIER}, 1},
    [TOP_N_SIGMA] = {'s', {"topnsigma"}, {SAMPLING_TOP_N_SIGMA}, 1},
    [TOP_K] = {'k', {"topk"}, {SAMPLING_TOP_K}, 1},
    [TYPICAL] = {'y', {"typp", "typ", "typicalp"}, {SAMPLING_TYPICAL_P}, 1},
    [TOP_P] = {'p', {"topp", "nucleus"}, {SAMPLING_TOP_P}, 1},
    [MIN_P] = {'m', {"minp"}, {SAMPLING_MIN_P}, 1},
    [XTC] = {'x', {"xtc"}, {SAMPLING_XTC_PROBABILITY}, 1},
    [TEMPERATURE] = {'t',
                     {"temperature", "temp"},
                     {SAMPLING_TEMPERATURE, SAMPLING_DYNATEMP_RANGE},
                     2},
    [INFILL] = {'i', {"infill"}, .key_count = 0},
};

/* Of the tokens that llama.cpp's "infill" sampler leaves, none is under half as likely as the best.
 */
static const double INFILL_MIN_P = 0.5;

static bool is_spelled(const char *given, const char *name) {
    for (; *given; given++)
        if (*given != '_' && *given != '-' && tolower((unsigned char)*given) != *name++)
            return false;
    return !*name;
}

/* The list is an array of names, or a string of letters. SAMPLER_COUNT for any other sampler, which
 * its own settings refuse if they turn it on. */
static sampler sampler_at(json_object *list, size_t index) {
    bool is_array = json_object_is_type(list, json_type_array);
    const char *text =
        json_object_get_string(is_array ? json_object_array_get_idx(list, index) : list);
    for (sampler each = 0; text && each < SAMPLER_COUNT; each++) {
        if (!is_array && text[index] == SAMPLERS[each].letter) return each;
        for (int i = 0; is_array && i < 3 && SAMPLERS[each].names[i]; i++)
            if (is_spelled(text, SAMPLERS[each].names[i])) return each;
    }
    return SAMPLER_COUNT;
}

static double neutral(sampling_key key) {
    return SAMPLING_SETTINGS[key].defaults[DEFAULTS_NEUTRAL];
}

static bool is_on(const task *t, sampler which) {
    for (int i = 0; i < SAMPLERS[which].key_count; i++) {
        sampling_key key = SAMPLERS[which].keys[i];
        if ((t->sampling.states[key] ? &t->sampling : &t->defaults)->values[key] != neutral(key))
            return true;
    }
    return false;
}

/* Whether it makes no difference which of the two runs first. */
static bool commute(const task *t, sampler a, sampler b) {
    if (b != TEMPERATURE) return a == TOP_K && b == MIN_P;
    return (a == TOP_N_SIGMA || a == TOP_K) && t->sampling.values[SAMPLING_DYNATEMP_RANGE] == 0;
}

/* places[s] counts from 1, and is 0 for a sampler that has no effect. */
static bool follow_order(task *t, const size_t places[SAMPLER_COUNT]) {
    bool cuts_before = false, cuts_after = false;
    for (sampler a = 0; a < TEMPERATURE; a++) {
        if (!places[a]) continue;
        for (sampler b = a + 1; b <= TEMPERATURE; b++) {
            if (!places[b] || commute(t, a, b)) continue;
            bool is_reversed = places[b] < places[a];
            if (b == TEMPERATURE && a > TOP_K)
                *(is_reversed ? &cuts_after : &cuts_before) = true;
            else if (is_reversed)
                return false;
        }
    }
    t->temperature_last = !cuts_after;
    return !(cuts_before && cuts_after);
}

void sampler_order_read(task *t, fields *f) {
    json_object *list = field_any(f, "samplers");
    if (!list || (field_is_empty(f, "samplers") && t->api != DEFAULTS_LLAMA_SERVER)) return;
    if (t->sampling.values[SAMPLING_MIROSTAT] != 0) { /* which llama-server runs in their place */
        field_ignore(f, "samplers");
        return;
    }
    size_t count = json_object_is_type(list, json_type_string)
                       ? (size_t)json_object_get_string_len(list)
                       : field_length(f, "samplers");
    size_t places[SAMPLER_COUNT + 1] = {0};
    for (size_t i = 0; i < count; i++) places[sampler_at(list, i)] = i + 1;
    for (sampler each = 0; each < INFILL; each++) {
        for (int i = 0; !places[each] && i < SAMPLERS[each].key_count; i++)
            sampling_layer_set(&t->sampling, SAMPLERS[each].keys[i],
                               neutral(SAMPLERS[each].keys[i]));
        if (!is_on(t, each)) places[each] = 0;
    }
    if (!follow_order(t, places))
        field_fail(f, "samplers",
                   "those that are on must come in the order penalties, dry, top_n_sigma, top_k, "
                   "typ_p, top_p, min_p, xtc, with temperature before or after the last four");
    if (places[INFILL]) sampling_layer_set(&t->sampling, SAMPLING_MIN_P, INFILL_MIN_P);
}
