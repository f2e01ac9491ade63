/* Model names, as hub.h describes them. */
#pragma once

#include "hub/hub.h"

#define NAME_HUGGING_FACE "hf.co"
#define NAME_OLLAMA "ollama.com"
#define NAME_DEFAULT_TAG "latest"
#define NAME_DEFAULT_QUANTISATION "Q4_K_M"

enum { NAME_PART_SIZE = 128 };

/* Every part but the revision is filled in, and is safe in a URL and as a file's name. */
typedef struct model_name {
    char host[NAME_PART_SIZE];
    char owner[NAME_PART_SIZE];
    char model[NAME_PART_SIZE];
    char tag[NAME_PART_SIZE];
    char revision[NAME_PART_SIZE]; /* "" for the main branch; may hold slashes */
    bool host_guessed;             /* written as owner/name, which both hubs use */
} model_name;

lathe_status name_parse(const char *text, model_name *name, lathe_error *error);
/* The shortest spelling that parses back to the same name. */
void name_spell(const model_name *name, char text[HUB_NAME_SIZE]);
bool name_equal(const model_name *a, const model_name *b);
bool name_has_host(const model_name *name, const char *host);
bool name_has_default_tag(const model_name *name);
const char *name_revision(const model_name *name); /* "main" if it has none */

/* What a name may stand for, likeliest first. Returns how many. */
enum { NAME_MEANINGS = 3 };
int name_meanings(const model_name *name, model_name meanings[NAME_MEANINGS]);

/* Ignoring case. */
bool name_ends_with(const char *text, const char *ending);
