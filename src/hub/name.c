#include "hub/name.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "base/common.h"
#include "base/error.h"

#define SCHEME "https://"
#define WORD_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

enum { NAME_LIMIT = 240 }; /* the parts together must make one file name */

static bool set_part(char part[NAME_PART_SIZE], const char *text, const char *allowed) {
    size_t length = strlen(text);
    if (length >= NAME_PART_SIZE || !strspn(text, WORD_CHARACTERS) || text[strspn(text, allowed)] ||
        strstr(text, ".."))
        return false;
    memcpy(part, text, length + 1);
    return true;
}

static const char *usual_host(const char *host) {
    if (!strcasecmp(host, "huggingface.co")) return NAME_HUGGING_FACE;
    return strcasecmp(host, "registry.ollama.ai") ? host : NAME_OLLAMA;
}

/* Cuts `text` at the separator, and returns what followed it; NULL if there is none. */
static const char *cut(char *separator) {
    if (!separator) return NULL;
    *separator = '\0';
    return separator + 1;
}

static bool split_unrevised(char *text, model_name *name) {
    char *last_slash = strrchr(text, '/');
    const char *tag = cut(strchr(last_slash ? last_slash : text, ':'));
    const char *model = cut(last_slash), *owner = cut(strrchr(text, '/')), *host = usual_host(text);
    if (!model) {
        model = text;
        host = NAME_OLLAMA;
    } else if (!owner && strcasecmp(host, NAME_OLLAMA) != 0) {
        owner = text;
        name->host_guessed = strcasecmp(owner, "library") != 0;
        host = name->host_guessed ? NAME_HUGGING_FACE : NAME_OLLAMA;
    }
    return set_part(name->host, host, WORD_CHARACTERS ".-:") &&
           set_part(name->owner, owner ? owner : "library", WORD_CHARACTERS ".-") &&
           set_part(name->model, model, WORD_CHARACTERS ".-") &&
           set_part(name->tag, tag ? tag : NAME_DEFAULT_TAG, WORD_CHARACTERS ".-");
}

/* NAME@REVISION:TAG or NAME:TAG@REVISION. Git allows no colon in a revision. */
static bool split(char *text, model_name *name) {
    char *at = strchr(text, '@');
    if (!at) return split_unrevised(text, name);
    const char *revision = cut(at), *tag = cut(strchr(at + 1, ':'));
    if (!split_unrevised(text, name) || !name_has_host(name, NAME_HUGGING_FACE)) return false;
    name->host_guessed = false;
    if (tag && (!name_has_default_tag(name) || !set_part(name->tag, tag, WORD_CHARACTERS ".-")))
        return false;
    return !strcmp(revision, "main") || set_part(name->revision, revision, WORD_CHARACTERS ".-/");
}

static bool is_address(const char *text) { return strncmp(text, SCHEME, strlen(SCHEME)) == 0; }

/* Turns what follows "https://" on a page of Hugging Face into a name: a repository's main page or
 * list of files means the repository, and a model file's page or download link means that file. */
static void simplify_address(char *address) {
    address[strcspn(address, "?#")] = '\0';
    size_t length = strlen(address);
    if (length && address[length - 1] == '/') address[length - 1] = '\0';
    char *rest = strchr(address, '/');
    for (int part = 0; part < 2 && rest; part++) rest = strchr(rest + 1, '/');
    if (!rest) return;
    bool is_tree = !strncmp(rest, "/tree/", strlen("/tree/"));
    bool is_file = !strncmp(rest, "/blob/", strlen("/blob/")) ||
                   !strncmp(rest, "/resolve/", strlen("/resolve/"));
    if (!is_tree && !is_file) return;
    const char *revision = strchr(rest + 1, '/') + 1, *file = strrchr(revision, '/');
    bool is_model = file && (name_ends_with(file, ".gguf") || name_ends_with(file, ".apr"));
    if (is_tree ? file != NULL : !is_model) return;
    *rest++ = '@';
    while (*revision && *revision != '/') {
        bool is_slash = strncasecmp(revision, "%2F", 3) == 0;
        *rest++ = (char)(is_slash ? '/' : *revision);
        revision += is_slash ? 3 : 1;
    }
    if (file) *rest++ = ':';
    memmove(rest, file ? file + 1 : "", file ? strlen(file) : 1);
}

lathe_status name_parse(const char *text, model_name *name, lathe_error *error) {
    *name = (model_name){0};
    char copy[NAME_LIMIT + 1];
    bool fits = snprintf(copy, sizeof copy, "%s", text + (is_address(text) ? strlen(SCHEME) : 0)) <=
                NAME_LIMIT;
    if (is_address(text)) simplify_address(copy);
    if (fits && split(copy, name)) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "\"%.240s\" is not a model name; write owner/name, owner/name:Q4_K_M, "
                "owner/name@REVISION, or an Ollama name such as llama3.2:1b",
                text);
}

bool name_has_host(const model_name *name, const char *host) {
    return strcasecmp(name->host, host) == 0;
}

bool name_has_default_tag(const model_name *name) {
    return strcasecmp(name->tag, NAME_DEFAULT_TAG) == 0;
}

const char *name_revision(const model_name *name) {
    return *name->revision ? name->revision : "main";
}

void name_spell(const model_name *name, char text[HUB_NAME_SIZE]) {
    bool hugging_face = name_has_host(name, NAME_HUGGING_FACE);
    bool library = name_has_host(name, NAME_OLLAMA) && !strcasecmp(name->owner, "library");
    int length = 0; /* NAME_LIMIT keeps it within the text */
    if (!hugging_face && !library) length = snprintf(text, HUB_NAME_SIZE, "%s/", name->host);
    if (!library) length += snprintf(text + length, HUB_NAME_SIZE - length, "%s/", name->owner);
    length += snprintf(text + length, HUB_NAME_SIZE - length, "%s", name->model);
    if (*name->revision)
        length += snprintf(text + length, HUB_NAME_SIZE - length, "@%s", name->revision);
    if (!hugging_face || !name_has_default_tag(name))
        snprintf(text + length, HUB_NAME_SIZE - length, ":%s", name->tag);
}

bool name_equal(const model_name *a, const model_name *b) {
    return name_has_host(a, b->host) && !strcasecmp(a->owner, b->owner) &&
           !strcasecmp(a->model, b->model) && !strcasecmp(a->tag, b->tag) &&
           !strcasecmp(a->revision, b->revision);
}

int name_meanings(const model_name *name, model_name meanings[NAME_MEANINGS]) {
    int count = 0;
    meanings[count++] = *name;
    if (name_has_host(name, NAME_HUGGING_FACE) && name_has_default_tag(name)) {
        meanings[count] = *name;
        snprintf(meanings[count++].tag, NAME_PART_SIZE, NAME_DEFAULT_QUANTISATION);
    }
    if (name->host_guessed) {
        meanings[count] = *name;
        snprintf(meanings[count++].host, NAME_PART_SIZE, NAME_OLLAMA);
    }
    return count;
}

bool name_ends_with(const char *text, const char *ending) {
    size_t length = strlen(text), ending_length = strlen(ending);
    return length >= ending_length && strcasecmp(text + length - ending_length, ending) == 0;
}

bool hub_looks_like_path(const char *text) {
    static const char *const extensions[] = {".gguf", ".safetensors", ".json", ".jinja",
                                             ".bin",  ".apr",         ".txt"};
    model_name name;
    if (name_parse(text, &name, NULL) != LATHE_OK) return true;
    /* A tag may be a whole file name. */
    if (!name_has_default_tag(&name) && name_has_host(&name, NAME_HUGGING_FACE)) return false;
    for (size_t i = 0; i < COUNT_OF(extensions); i++)
        if (name_ends_with(text, extensions[i])) return true;
    return !name_has_host(&name, NAME_HUGGING_FACE) && !name_has_host(&name, NAME_OLLAMA);
}
