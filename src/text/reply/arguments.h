/* Turning a call's arguments, as the model writes them, into fragments of one JSON object.
 * The text has been accepted by the grammar of the same style. */
#pragma once

#include "text/reply/rules.h"

typedef enum arguments_place {
    BETWEEN_VALUES,
    IN_KEY,
    IN_VALUE, /* of a type not yet known */
    IN_STRING,
    AFTER_BACKSLASH,
    ARGUMENTS_DONE,
} arguments_place;

/* Starts as {0}, and may read one call after another. */
typedef struct arguments_reader {
    const markup *markup;
    const grammar_style *style;
    json_object *parameters; /* the function's schema */
    arguments_place place;
    buffer brackets; /* those that are open */
    char quote;      /* of the Python string in hand */
    buffer key;
    unsigned types; /* that the parameter `key` may have */
    bool has_members;
    /* The rules' `calls_as_json`, or NULL. It is followed only when a value's type is in doubt. */
    grammar *as_json;
    grammar_matcher *matcher;
    buffer unmatched; /* the name and JSON that `matcher` has yet to be given */
} arguments_reader;

void arguments_start(arguments_reader *reader, const reply_rules *rules,
                     const reply_function *function);
void arguments_free(arguments_reader *reader);

/* Appends to `json` what is certain, and returns the bytes used. The rest must be given again, with
 * any more, unless the place is then ARGUMENTS_DONE. It pauses at the start of a tagged value. */
size_t arguments_read(arguments_reader *reader, span text, buffer *json);
bool arguments_may_be_in_tagged_string(const arguments_reader *reader);
