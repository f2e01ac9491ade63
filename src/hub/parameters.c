#include "hub/parameters.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "base/sampling_settings.h"

static bool is_used_number(const char *name) {
    static const char *const OTHERS[] = {"num_predict", "num_ctx", "seed"};
    for (size_t i = 0; i < COUNT_OF(OTHERS); i++)
        if (!strcmp(name, OTHERS[i])) return true;
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++)
        if (!strcmp(name, SAMPLING_SETTINGS[key].json_name)) return true;
    return false;
}

void parameters_note_unused(hub_model *model, const char *name) {
    size_t length = strlen(model->unused);
    snprintf(model->unused + length, sizeof model->unused - length, "%s%s", length ? ", " : "",
             name);
}

static bool is_string_list(const json_object *value) {
    bool is_list = json_object_is_type(value, json_type_array);
    for (size_t i = 0; i < json_length(value); i++)
        is_list &= json_object_is_type(json_object_array_get_idx(value, i), json_type_string);
    return is_list;
}

/* A parameter that is not used here changes no answer in Ollama (Options, in its api/types.go). */
static lathe_status check_parameter(hub_model *model, const char *name, json_object *value,
                                    lathe_error *error) {
    if (!value) return LATHE_OK;
    bool is_stop = !strcmp(name, "stop");
    if (!is_stop && !is_used_number(name))
        parameters_note_unused(model, name);
    else if (!(is_stop ? is_string_list(value) : json_is_number(value)))
        return FAIL(error, LATHE_ERROR_FORMAT, "the parameter %s of %s is not %s; create it again",
                    name, model->name, is_stop ? "a list of strings" : "a number");
    return LATHE_OK;
}

lathe_status parameters_check_ranges(const json_object *parameters, lathe_error *error) {
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        const sampling_setting *each = &SAMPLING_SETTINGS[key];
        double value = json_get_number(parameters, each->json_name, NAN);
        if (!each->is_integer && !isnan(value) && !sampling_accepts(key, value))
            return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is %.9g, but must be from %g to %g",
                        each->json_name, value, each->minimum, each->maximum);
    }
    return LATHE_OK;
}

/* As in Ollama, 5.0 is 5. */
static int32_t get_count(const json_object *parameters, const char *key, int32_t otherwise) {
    return (int32_t)fmin(fmax(json_get_number(parameters, key, otherwise), -1), INT32_MAX);
}

static void apply_sampling(const json_object *parameters, lathe_request *request) {
    sampling_layer layer = {.windowed_penalties = true};
    for (sampling_key key = 0; key < SAMPLING_KEYS; key++) {
        const sampling_setting *each = &SAMPLING_SETTINGS[key];
        double value = json_get_number(parameters, each->json_name, NAN);
        /* A count must fit its field. The engine refuses any other value that is out of range. */
        if (each->is_integer && !isnan(value))
            value = fmin(fmax(value, each->minimum), each->maximum);
        sampling_layer_set(&layer, key, value);
    }
    if (layer.states[SAMPLING_REPEAT_PENALTY] || layer.states[SAMPLING_PRESENCE_PENALTY] ||
        layer.states[SAMPLING_FREQUENCY_PENALTY])
        sampling_layer_assume_window(&layer);
    sampling_layer_apply(&layer, request);
}

static lathe_status read_stops(const json_object *stops, hub_model *model, lathe_error *error) {
    size_t count = json_length(stops);
    if (!count) return LATHE_OK;
    model->stops = calloc(count, sizeof *model->stops);
    if (!model->stops) return FAIL_MEMORY(error);
    for (size_t i = 0; i < count; i++) {
        json_object *stop = json_object_array_get_idx(stops, i);
        if (!json_object_get_string_len(stop)) continue;
        model->stops[model->stop_count] = strdup(json_object_get_string(stop));
        if (!model->stops[model->stop_count++]) return FAIL_MEMORY(error);
    }
    return LATHE_OK;
}

lathe_status parameters_read(hub_model *model, lathe_error *error) {
    json_object *parameters = NULL;
    if (json_parse_text(model->files->parameters, strlen(model->files->parameters), &parameters,
                        NULL) == LATHE_ERROR_MEMORY)
        return FAIL_MEMORY(error);
    if (!json_object_is_type(parameters, json_type_object)) {
        json_object_put(parameters);
        return FAIL(error, LATHE_ERROR_FORMAT,
                    "the parameters of %s are not a JSON object; create or pull it again",
                    model->name);
    }
    lathe_status status = LATHE_OK;
    json_object_iter member;
    json_object_object_foreachC(parameters, member) {
        if (status == LATHE_OK) status = check_parameter(model, member.key, member.val, error);
    }
    model->context = (int32_t)max64(get_count(parameters, "num_ctx", 0), 0);
    if (status == LATHE_OK) status = read_stops(json_get_array(parameters, "stop"), model, error);
    json_object_put(parameters);
    return status;
}

void parameters_lay_over(buffer *text, json_object *given) {
    json_object *merged = NULL;
    bool is_whole =
        !text->failed && (!text->data || json_parse_text(text->data, text->length, &merged, NULL) !=
                                             LATHE_ERROR_MEMORY);
    bool has_own = json_object_is_type(merged, json_type_object);
    json_object_iter member;
    json_object_object_foreachC(given, member) {
        if (has_own && member.val)
            is_whole &=
                json_edit_set(merged, member.key, json_object_get(member.val), NULL) == LATHE_OK;
    }
    const char *json = json_object_to_json_string(has_own ? merged : given);
    buffer_free(text);
    if (json) buffer_append_string(text, json);
    text->failed |= !json || !is_whole;
    json_object_put(merged);
}

lathe_status hub_apply_parameters(const hub_model *model, lathe_request *request,
                                  lathe_error *error) {
    json_object *parameters = NULL;
    if (!model->files->parameters) return LATHE_OK;
    TRY(json_parse_text(model->files->parameters, strlen(model->files->parameters), &parameters,
                        error));
    apply_sampling(parameters, request);
    int32_t most = get_count(parameters, "num_predict", 0);
    if (most) request->max_tokens = most;
    int64_t seed = json_get_integer(parameters, "seed", get_count(parameters, "seed", -1));
    if (seed >= 0) request->seed = (uint64_t)seed;
    if (model->stop_count) {
        request->stops = (const char *const *)model->stops;
        request->stop_count = model->stop_count;
    }
    json_object_put(parameters);
    return LATHE_OK;
}
