#include "base/model_files.h"

#include <stdlib.h>
#include <string.h>

#define PART(name, member) \
    { name, "lathe.modelfile." name, offsetof(lathe_model_files, member) }

const model_part_info MODEL_PARTS[MODEL_PART_COUNT] = {
    [PART_SYSTEM] = PART("system", system),
    [PART_PARAMETERS] = PART("parameters", parameters),
    [PART_MESSAGES] = PART("messages", messages),
    [PART_TEMPLATE] = PART("template", go_template),
    [PART_RENDERER] = PART("renderer", renderer),
    [PART_PARSER] = PART("parser", parser),
};

_Static_assert(sizeof(lathe_model_files) ==
                   sizeof(size_t) + (3 + MODEL_PART_COUNT) * sizeof(char *),
               "each member but the three paths needs a line in MODEL_PARTS");

const char *model_files_get(const lathe_model_files *files, model_part part) {
    return *(const char *const *)((const char *)files + MODEL_PARTS[part].offset);
}

void model_files_set(lathe_model_files *files, model_part part, const char *text) {
    *(const char **)((char *)files + MODEL_PARTS[part].offset) = text;
}

static size_t size_of(const char *text) { return text ? strlen(text) + 1 : 0; }

static const char *place(char **next, const char *text) {
    if (!text) return NULL;
    const char *copy = memcpy(*next, text, size_of(text));
    *next += size_of(text);
    return copy;
}

lathe_model_files *model_files_copy(const lathe_model_files *files) {
    size_t bytes =
        sizeof *files + size_of(files->path) + size_of(files->adapter) + size_of(files->draft);
    for (model_part part = 0; part < MODEL_PART_COUNT; part++)
        bytes += size_of(model_files_get(files, part));
    lathe_model_files *copy = malloc(bytes);
    if (!copy) return NULL;
    char *next = (char *)(copy + 1);
    *copy = (lathe_model_files){.size = sizeof *copy, .path = place(&next, files->path)};
    copy->adapter = place(&next, files->adapter);
    copy->draft = place(&next, files->draft);
    for (model_part part = 0; part < MODEL_PART_COUNT; part++)
        model_files_set(copy, part, place(&next, model_files_get(files, part)));
    return copy;
}
