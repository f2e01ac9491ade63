#include "server/api/anthropic_tools.h"

#include <string.h>

#include "base/common.h"

/* In these schemas, ' stands for ". */
#define MEMBER(name, type, about) "'" name "':{'type':'" type "','description':'" about "'}"
/* clang-format off */
#define FILE_SCHEMA(commands, others, required) \
    "{'type':'object','properties':{'command':{'type':'string','enum':" \
    "['view','create','str_replace','insert'" commands "]}," \
    MEMBER("path", "string", "The file or directory.") "," \
    "'view_range':{'type':'array','items':{'type':'integer'},'description':" \
    "'For view: the first and last line, counted from 1. A last of -1 is the end.'}," \
    MEMBER("file_text", "string", "For create: all that the file is to hold.") "," \
    MEMBER("old_str", "string", "For str_replace: exact text that occurs once in the file.") "," \
    MEMBER("insert_line", "integer", "For insert: the line to insert after; 0 is the top.") "," \
    others "},'required':[" required "]}"
#define NEW_TEXT \
    MEMBER("new_str", "string", "For str_replace: the text to put in its place.") "," \
    MEMBER("insert_text", "string", "For insert: the text to add.")
#define EDITOR "Views a file or a directory, creates a file, or edits one."
#define OLDER_EDITOR_SCHEMA FILE_SCHEMA(",'undo_edit'", \
    MEMBER("new_str", "string", "For str_replace and insert: the new text."), "'command','path'")

/* The first whose `type` starts the tool's own applies. */
static const struct {
    const char *type, *description, *schema;
} TOOLS[] = {
    {"bash_",
     "Runs a command in a bash shell, which keeps its directory and variables between calls.",
     "{'type':'object','properties':{"
     MEMBER("command", "string", "The command to run. Required, unless restarting.") ","
     MEMBER("restart", "boolean", "True starts a fresh shell instead.") "}}"},
    {"text_editor_20241022", EDITOR, OLDER_EDITOR_SCHEMA},
    {"text_editor_20250124", EDITOR, OLDER_EDITOR_SCHEMA},
    {"text_editor_", EDITOR, FILE_SCHEMA("", NEW_TEXT, "'command','path'")},
    {"memory_",
     "Keeps notes between conversations, as files under /memories. View that directory before "
     "you start a task.",
     FILE_SCHEMA(",'delete','rename'", NEW_TEXT ","
                 MEMBER("old_path", "string", "For rename, in place of path: the present name.") ","
                 MEMBER("new_path", "string", "For rename: the new name."), "'command'")},
};
/* clang-format on */

static json_object *parse_schema(const char *picture) {
    buffer text = {0};
    json_object *schema = NULL;
    buffer_append_string(&text, picture);
    for (size_t i = 0; i < text.length; i++)
        if (text.data[i] == '\'') text.data[i] = '"';
    if (!text.failed) (void)json_parse_text(text.data, text.length, &schema, NULL);
    buffer_free(&text);
    return schema;
}

static bool starts_with(const char *text, const char *start) {
    return !strncmp(text, start, strlen(start));
}

void anthropic_read_defined_tool(chat_input *chat, fields *tool) {
    const char *type = field_required_string(tool, "type");
    size_t i = 0;
    while (i < COUNT_OF(TOOLS) && !starts_with(type, TOOLS[i].type)) i++;
    if (i == COUNT_OF(TOOLS)) {
        chat_input_drop_tool(chat, tool);
        return;
    }
    /* The body owns the schema, as it does those that the client wrote. */
    json_object *schema = parse_schema(TOOLS[i].schema);
    if (!schema || json_object_object_add(tool->object, "input_schema", schema) != 0) {
        json_object_put(schema);
        problem_out_of_memory(tool->problem);
        return;
    }
    chat_function function = chat_input_read_function(tool, "input_schema");
    function.description = TOOLS[i].description;
    chat_input_add_function(chat, tool, function);
    field_any(tool, "max_characters"); /* which the client's own editor obeys */
    fields_list_unread(tool);
}
