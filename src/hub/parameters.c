#include "hub/parameters.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/common.h"
#include "base/error.h"
#include "base/json.h"

static const char *const USED[] = {
    "temperature",       "top_k",       "top_p",   "min_p", "repeat_penalty",
    "repeat_last_n",     "num_predict", "num_ctx", "seed",  "presence_penalty",
    "frequency_penalty", "stop",
};

void parameters_note_unused(hub_model *model, const char *name) {
    size_t length = strlen(model->unused);
    snprintf(model->unused + length, sizeof model->unused - length, "%s%s", length ? ", " : "",
             name);
}

static int32_t get_count(const json_object *parameters, const char *key, int32_t otherwise) {
    return (int32_t)min64(max64(json_get_integer(parameters, key, otherwise), -1), INT32_MAX);
}

static void get_float(const json_object *parameters, const char *key, float *value) {
    *value = (float)json_get_number(parameters, key, *value);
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
    json_object_iter member;
    json_object_object_foreachC(parameters, member) {
        size_t i = 0;
        while (i < COUNT_OF(USED) && strcmp(member.key, USED[i]) != 0) i++;
        if (i == COUNT_OF(USED)) parameters_note_unused(model, member.key);
    }
    model->context = (int32_t)max64(get_count(parameters, "num_ctx", 0), 0);
    lathe_status status = read_stops(json_get_array(parameters, "stop"), model, error);
    json_object_put(parameters);
    return status;
}

lathe_status hub_apply_parameters(const hub_model *model, lathe_request *request,
                                  lathe_error *error) {
    json_object *parameters = NULL;
    if (!model->files->parameters) return LATHE_OK;
    TRY(json_parse_text(model->files->parameters, strlen(model->files->parameters), &parameters,
                        error));
    get_float(parameters, "temperature", &request->temperature);
    get_float(parameters, "top_p", &request->top_p);
    get_float(parameters, "min_p", &request->min_p);
    get_float(parameters, "repeat_penalty", &request->repeat_penalty);
    get_float(parameters, "presence_penalty", &request->presence_penalty);
    get_float(parameters, "frequency_penalty", &request->frequency_penalty);
    request->top_k = (int32_t)max64(get_count(parameters, "top_k", request->top_k), 0);
    if (json_get(parameters, "repeat_penalty")) request->repeat_window = HUB_REPEAT_WINDOW;
    request->repeat_window = get_count(parameters, "repeat_last_n", request->repeat_window);
    int32_t most = get_count(parameters, "num_predict", 0);
    if (most) request->max_tokens = most;
    int64_t seed = json_get_integer(parameters, "seed", -1);
    if (seed >= 0) request->seed = (uint64_t)seed;
    if (model->stop_count) {
        request->stops = (const char *const *)model->stops;
        request->stop_count = model->stop_count;
    }
    json_object_put(parameters);
    return LATHE_OK;
}
