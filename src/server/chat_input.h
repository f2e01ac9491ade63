/* A conversation in the one form that every dialect reads into: its turns, the functions that the
 * model may call, and how it is to reason. It borrows from the request's body. */
#pragma once

#include "server/fields.h"

typedef struct chat_text {
    const char *bytes;
    size_t length;
    bool starts_paragraph; /* instead of being a part of its own */
} chat_text;

typedef struct chat_turn {
    const char *role;
    buffer parts; /* chat_text[] */
    bool paragraph_ended;
    /* The assistant's. */
    buffer reasoning;
    buffer calls;        /* JSON objects, with commas between */
    const char *call_id; /* that a tool's result answers, or NULL */
    const char *name;    /* of its author, or of the function whose result it is; or NULL */
} chat_turn;

typedef struct chat_function {
    const char *group; /* the namespace that holds it, or NULL */
    const char *name;
    const char *description; /* or NULL */
    json_object *parameters; /* a JSON Schema, or NULL */
    bool is_strict;
    /* It takes free text, which the model gives as the one argument "input". */
    bool takes_text;
    const char *text_grammar; /* shown to the model, or NULL */
    char *full_name;          /* as the model knows it; set by chat_input_add_function */
} chat_function;

typedef enum chat_thinking { THINKING_DEFAULT, THINKING_ON, THINKING_OFF } chat_thinking;

/* Starts as {0}. */
typedef struct chat_input {
    buffer turns;        /* chat_turn[] */
    bool continues_last; /* the last turn is the start of the reply */
    bool opens_no_reply; /* the template adds no generation prompt */
    json_object *template_variables;
    json_counts argument_values; /* in all the calls whose arguments came as text */

    buffer functions; /* chat_function[] */
    lathe_tool_choice tool_choice;
    const char *tool_name; /* the full name of the function that must be called, or NULL */
    bool no_parallel_calls;
    char dropped_tool[FIELD_NAME_SIZE]; /* a field that offered a provider's own tool, or "" */

    chat_thinking thinking;
    const char *reasoning_effort; /* from "minimal" to "max", or NULL */
    int reasoning_budget;         /* 0 for no limit */
    bool hides_reasoning;
    char reasoning_field[FIELD_NAME_SIZE]; /* the first that asked for any, or "" */
} chat_input;

void chat_input_free(chat_input *chat);

/* ---- Turns. Text and calls go to the last one; `f` takes any problem. ---- */

static inline size_t chat_input_count(const chat_input *chat) {
    return chat->turns.length / sizeof(chat_turn);
}
static inline chat_turn *chat_input_turns(const chat_input *chat) {
    return (chat_turn *)chat->turns.data;
}
/* NULL if there is none. */
static inline chat_turn *chat_input_last(const chat_input *chat) {
    return chat->turns.length ? chat_input_turns(chat) + chat_input_count(chat) - 1 : NULL;
}

void chat_input_add_turn(chat_input *chat, fields *f, const char *role);
/* Adds a turn only if the last has another role. */
void chat_input_join_turn(chat_input *chat, fields *f, const char *role);
/* More text in the last turn will follow a blank line. */
void chat_input_end_paragraph(chat_input *chat);
void chat_input_add_result(chat_input *chat, fields *f, const char *call_id, const char *name);
void chat_input_add_text(chat_input *chat, fields *f, const char *text, size_t length);
void chat_input_add_reasoning(chat_input *chat, fields *f, const char *text, size_t length);
/* The arguments are at `key`: an object, its JSON text, or the free text that `called` takes. */
void chat_input_read_call(chat_input *chat, fields *f, const char *key, const char *id,
                          const chat_function *called);

/* A string that must be there. */
void chat_input_read_text(chat_input *chat, fields *f, const char *key);
/* A string that may be absent. */
void chat_input_read_reasoning(chat_input *chat, fields *f, const char *key);
/* Tells both the model and the client that what is at `key` was left out of a tool's result. */
void chat_input_leave_out(chat_input *chat, fields *f, const char *key, bool is_picture);
/* One element of an array of content: text in any dialect's spelling. Anything else is left out of
 * a tool's result, and refused elsewhere. */
void chat_input_read_part(chat_input *chat, fields *part);
/* A string, an array of parts, or nothing. */
void chat_input_read_content(chat_input *chat, fields *f, const char *key);
/* A new turn with that content. */
void chat_input_read_turn(chat_input *chat, const char *role, fields *f, const char *key);
/* Continues the last turn, if it is the assistant's and makes no call. */
void chat_input_continue_assistant(chat_input *chat);

/* After the turns: "low" and "high" become an instruction at the end of the first. */
void chat_input_read_verbosity(chat_input *chat, fields *f, const char *key);

/* ---- Functions ---- */

static inline size_t chat_input_function_count(const chat_input *chat) {
    return chat->functions.length / sizeof(chat_function);
}
static inline chat_function *chat_input_functions(const chat_input *chat) {
    return (chat_function *)chat->functions.data;
}

/* Reads "name", "description" and "strict", and the schema at `schema_key`. */
chat_function chat_input_read_function(fields *f, const char *schema_key);
void chat_input_add_function(chat_input *chat, fields *f, chat_function function);
void chat_input_remove_function(chat_input *chat, chat_function *function);
/* NULL if it was not declared. */
chat_function *chat_input_find_function(const chat_input *chat, const char *full_name);
/* A tool that lathe cannot offer is refused, or left out if agents send it unasked. */
void chat_input_drop_tool(chat_input *chat, fields *tool);
/* After the tools and the choice among them. Refuses a request that had only such tools. */
void chat_input_check_dropped(const chat_input *chat, fields *body);
/* After the functions. `name` may be NULL for any of them. */
void chat_input_require_call(chat_input *chat, fields *body, const char *name);

/* ---- Reasoning ---- */

void chat_input_set_thinking(chat_input *chat, fields *f, const char *key, bool is_on);
/* Of all but the last `kept` replies that have any. A reply spans its calls and their results. */
void chat_input_clear_reasoning(chat_input *chat, int kept);
/* A word from "none" to "max". */
void chat_input_read_effort(chat_input *chat, fields *f, const char *key);
/* Tokens: 0 is none, and -1 no limit. */
void chat_input_read_budget(chat_input *chat, fields *f, const char *key);
