#include "cli/chat_commands.h"

#include <string.h>
#include <unistd.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "base/model_files.h"
#include "cli/progress.h"
#include "cli/show.h"
#include "hub/modelfile.h"
#include "hub/parameters.h"

#define SPACES " \t\n"

static const char HELP[] =
    "  /set               change a setting; alone, it lists them\n"
    "  /show PART         info, modelfile, parameters, system, template or license\n"
    "  /save NAME         store the settings and the conversation as a model\n"
    "  /load MODEL        go on with a saved conversation, or another model\n"
    "  /clear             forget the conversation\n"
    "  /bye or Ctrl-D     leave\n"
    "  \\ at a line's end  continue on the next line\n"
    "  \"\"\"                begin or end a text of several lines\n"
    "  Ctrl-C             stop the reply, or discard the line\n";

static const char SET_HELP[] =
    "  /set parameter NAME VALUE    one of a Modelfile's, such as temperature or num_ctx\n"
    "  /set system TEXT             the system prompt\n"
    "  /set think [LEVEL], nothink  reasoning\n"
    "  /set format json, noformat   answers in JSON\n"
    "  /set verbose, quiet          timings\n"
    "  /set history, nohistory      recalling lines with the arrow keys\n";

/* Cuts the first word off `*rest`. */
static const char *take_word(char **rest) {
    char *word = *rest + strspn(*rest, SPACES), *end = word + strcspn(word, SPACES);
    *rest = end + strspn(end, SPACES);
    *end = '\0';
    return word;
}

static char *without_quotes(char *text) {
    size_t length = strlen(text), width = strncmp(text, "\"\"\"", 3) == 0 ? 3 : *text == '"';
    if (length < 2 * width || strncmp(text, text + length - width, width) != 0) return text;
    text[length - width] = '\0';
    return text + width;
}

/* ---- Settings ---- */

static lathe_status refresh_request(chat_session *session, lathe_error *error) {
    lathe_request *request = &session->chat->request;
    TRY(session->start_request(session, error));
    if (session->changed.files) TRY(hub_apply_parameters(&session->changed, request, error));
    if (session->format == FORMAT_AS_FLAGS) return LATHE_OK;
    request->regex = request->grammar = NULL;
    request->schema = session->format == FORMAT_JSON ? "{\"type\": \"object\"}" : NULL;
    return LATHE_OK;
}

/* The old model goes first, as both may not fit. So it is made sure that the new one will load. */
static lathe_status load(chat_session *session, const hub_model *wanted, int32_t context,
                         lathe_error *error) {
    cli_model *model = session->model;
    lathe_model_options options = model->options;
    options.context = context;
    bool has_room;
    TRY(lathe_model_fits(wanted->files, &options, &has_room, error));
    lathe_model_free(model->loaded);
    model->loaded = NULL;
    lathe_status status = lathe_model_load_files(wanted->files, &options, &model->loaded, error);
    session->chat->model = model->loaded;
    session->has_ended = status != LATHE_OK;
    model->options.context = context;
    return status;
}

/* Takes the parameters over, if they can be obeyed. */
static lathe_status adopt_parameters(chat_session *session, json_object *parameters,
                                     lathe_error *error) {
    hub_model changed = {0};
    lathe_model_files files = {.parameters = json_object_to_json_string(parameters)};
    changed.files = files.parameters ? model_files_copy(&files) : NULL;
    lathe_status status = changed.files ? parameters_read(&changed, error) : FAIL_MEMORY(error);
    if (status == LATHE_OK && changed.context != session->changed.context)
        status = load(session, &session->model->stored, changed.context, error);
    if (status != LATHE_OK) {
        hub_model_free(&changed);
        return status;
    }
    if (strcmp(changed.unused, session->changed.unused) != 0)
        cli_note("warning: these parameters have no effect here: %s", changed.unused);
    hub_model_free(&session->changed);
    json_object_put(session->parameters);
    session->changed = changed;
    session->parameters = json_object_get(parameters);
    return refresh_request(session, error);
}

/* As in Ollama, each word after "stop" is one, and together they replace the list. */
static lathe_status set_parameter(chat_session *session, char *rest, lathe_error *error) {
    const char *name = take_word(&rest);
    if (!*rest) return FAIL(error, LATHE_ERROR_ARGUMENT, "write /set parameter NAME VALUE");
    json_object *parameters = NULL;
    if (session->parameters)
        json_object_deep_copy(session->parameters, &parameters, NULL);
    else
        parameters = json_object_new_object();
    if (!parameters) return FAIL_MEMORY(error);
    json_object_object_del(parameters, name);
    lathe_status status = LATHE_OK;
    while (status == LATHE_OK && *rest) {
        char *value = rest, *closing = *rest == '"' ? strchr(rest + 1, '"') : NULL;
        rest = strcmp(name, "stop") != 0 ? rest + strlen(rest) : closing ? closing : rest;
        take_word(&rest);
        status = modelfile_set_parameter(parameters, name, without_quotes(value), error);
    }
    if (status == LATHE_OK) status = adopt_parameters(session, parameters, error);
    json_object_put(parameters);
    return status;
}

static lathe_status set_system(chat_session *session, char *text, lathe_error *error) {
    if (!*text)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "write /set system TEXT, or \"\" for none");
    buffer_free(&session->system);
    buffer_append_string(&session->system, without_quotes(text));
    session->chat->system = session->system.length ? session->system.data : NULL;
    return session->system.failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status set_thinking(conversation *chat, bool thinks, const char *level,
                                 lathe_error *error) {
    static const char *const LEVELS[] = {"minimal", "low", "medium", "high", "xhigh", "max", NULL};
    const char *const *effort = LEVELS;
    while (*effort && strcmp(*effort, level) != 0) effort++;
    if (*level && !*effort)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the level is low, medium or high, not %.40s",
                    level);
    if (thinks && !(lathe_chat_abilities(lathe_model_tokenizer(chat->model)) & LATHE_CHAT_REASONS))
        cli_note("warning: the chat template shows no reasoning, so this may do nothing");
    chat->think = thinks;
    chat->no_think = !thinks;
    chat->effort = thinks ? *effort : NULL;
    return LATHE_OK;
}

static lathe_status set(chat_session *session, const char *what, char *rest, lathe_error *error) {
    bool is_off = strncmp(what, "no", 2) == 0;
    const char *feature = what + (is_off ? 2 : 0);
    if (!strcmp(what, "parameter")) return set_parameter(session, rest, error);
    if (!strcmp(what, "system")) return set_system(session, rest, error);
    if (!strcmp(feature, "think")) return set_thinking(session->chat, !is_off, rest, error);
    if (!strcmp(feature, "format")) {
        if (!is_off && strcmp(rest, "json") != 0)
            return FAIL(error, LATHE_ERROR_ARGUMENT, "write /set format json");
        session->format = is_off ? FORMAT_NONE : FORMAT_JSON;
        return refresh_request(session, error);
    }
    if (!strcmp(what, "verbose") || !strcmp(what, "quiet"))
        session->chat->show_timings = *what == 'v';
    else if (!strcmp(feature, "history"))
        session->forgets_lines = is_off;
    else if (!strcmp(what, "wordwrap"))
        return FAIL(error, LATHE_ERROR_UNSUPPORTED, "lathe leaves wrapping to the terminal");
    else if (strcmp(what, "nowordwrap") != 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "there is no setting %.40s; /set lists them",
                    what);
    return LATHE_OK;
}

static lathe_status command_set(chat_session *session, char *rest, lathe_error *error) {
    const char *what = take_word(&rest);
    if (!*what) {
        fputs(SET_HELP, stderr);
        return LATHE_OK;
    }
    TRY(set(session, what, rest, error));
    cli_note("set %s", what);
    return LATHE_OK;
}

/* ---- The model ---- */

/* As it stands in this chat, with what /set has changed. */
static lathe_status command_show_part(chat_session *session, char *rest, lathe_error *error) {
    hub_model model = session->model->stored;
    lathe_model_files files = *model.files;
    buffer parameters = {0};
    if (files.parameters) buffer_append_string(&parameters, files.parameters);
    if (session->parameters) parameters_lay_over(&parameters, session->parameters);
    files.parameters = parameters.data;
    files.system = session->chat->system;
    model.files = &files;
    lathe_status status = LATHE_OK;
    if (!strcmp(rest, "template") && session->model->options.chat_template)
        cli_write_string(stdout, session->model->options.chat_template);
    else
        status = parameters.failed ? FAIL_MEMORY(error) : show_model(&model, rest, error);
    buffer_free(&parameters);
    return status;
}

static lathe_status describe_session(const chat_session *session, json_object *recipe,
                                     lathe_error *error) {
    const conversation *chat = session->chat;
    TRY(json_edit_set(recipe, "system", json_object_new_string(chat->system ? chat->system : ""),
                      error));
    if (session->parameters)
        TRY(json_edit_set(recipe, "parameters", json_object_get(session->parameters), error));
    return chat->history ? json_edit_set(recipe, "messages", json_object_get(chat->history), error)
                         : LATHE_OK;
}

static lathe_status command_save(chat_session *session, char *name, lathe_error *error) {
    if (!*name) return FAIL(error, LATHE_ERROR_ARGUMENT, "write /save NAME");
    json_object *recipe = json_object_new_object();
    lathe_status status = recipe ? describe_session(session, recipe, error) : FAIL_MEMORY(error);
    hub_model *stored = &session->model->stored, saved;
    if (status == LATHE_OK) status = progress_create(name, stored, recipe, error);
    json_object_put(recipe);
    TRY(status);
    cli_note("saved %s; /load it, or `lathe run` it", name);
    /* Saved over itself, the model's files have moved, and its messages are now the history. */
    if (access(stored->files->path, F_OK) == 0 || hub_find(name, &saved, NULL) != LATHE_OK)
        return LATHE_OK;
    conversation *chat = session->chat;
    if (chat->system == stored->files->system) chat->system = saved.files->system;
    chat->examples = saved.files->messages;
    hub_model_free(stored);
    *stored = saved;
    return refresh_request(session, error);
}

static void print_messages(const char *text) {
    json_object *messages = NULL;
    if (text) json_parse_text(text, strlen(text), &messages, NULL);
    for (size_t i = 0; i < json_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        const char *role = json_get_string(message, "role", "");
        if (!strcmp(role, "system")) continue;
        fputs(strcmp(role, "user") ? "" : ">>> ", stderr);
        cli_write_string(stderr, json_get_string(message, "content", ""));
        fputs(strcmp(role, "user") ? "\n\n" : "\n", stderr);
    }
    json_object_put(messages);
}

static lathe_status command_load(chat_session *session, char *name, lathe_error *error) {
    if (!*name) return FAIL(error, LATHE_ERROR_ARGUMENT, "write /load MODEL");
    cli_model *model = session->model;
    hub_model wanted;
    TRY(cli_find_model(without_quotes(name), false, &wanted, error));
    int32_t context = model->flags.context ? (int32_t)model->flags.context : wanted.context;
    lathe_status status = load(session, &wanted, context, error);
    if (status != LATHE_OK) {
        hub_model_free(&wanted);
        return status;
    }
    hub_model_free(&model->stored);
    model->stored = wanted;
    chat_session_free(session);
    conversation_clear(session->chat);
    session->chat->system = wanted.files->system;
    session->chat->examples = wanted.files->messages;
    cli_note("loaded %s", wanted.name);
    print_messages(wanted.files->messages);
    return refresh_request(session, error);
}

/* ---- Choosing ---- */

static lathe_status command_clear(chat_session *session, char *rest, lathe_error *error) {
    (void)rest, (void)error;
    conversation_clear(session->chat);
    cli_note("cleared the conversation");
    return LATHE_OK;
}

static lathe_status command_help(chat_session *session, char *rest, lathe_error *error) {
    (void)session, (void)error;
    fputs(strcmp(rest + (*rest == '/'), "set") ? HELP : SET_HELP, stderr);
    return LATHE_OK;
}

static lathe_status command_leave(chat_session *session, char *rest, lathe_error *error) {
    (void)rest, (void)error;
    session->has_ended = true;
    return LATHE_OK;
}

typedef struct command {
    const char *name;
    lathe_status (*run)(chat_session *session, char *rest, lathe_error *error);
    bool takes_more;
} command;

static const command COMMANDS[] = {
    {"/set", command_set, true},      {"/show", command_show_part, true},
    {"/save", command_save, true},    {"/load", command_load, true},
    {"/help", command_help, true},    {"/?", command_help, true},
    {"/clear", command_clear, false}, {"/bye", command_leave, false},
    {"/exit", command_leave, false},  {"/quit", command_leave, false},
};

static const command *find_command(const char *word, size_t length) {
    for (const command *each = COMMANDS; each < COMMANDS + COUNT_OF(COMMANDS); each++)
        if (strlen(each->name) == length && strncmp(each->name, word, length) == 0) return each;
    return NULL;
}

bool chat_is_command(const char *message) {
    message += strspn(message, SPACES);
    size_t length = strcspn(message, SPACES);
    const command *known = find_command(message, length);
    if (known && known->takes_more) return true;
    /* One word is a command, though it be mistyped. */
    return *message == '/' && length > 1 && !message[length + strspn(message + length, SPACES)] &&
           strspn(message + 1, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ") ==
               length - 1;
}

lathe_status chat_run_command(chat_session *session, const char *message, lathe_error *error) {
    size_t length = strlen(message);
    while (length && strchr(SPACES, message[length - 1])) length--;
    char *copy = strndup(message, length), *rest = copy;
    if (!copy) return FAIL_MEMORY(error);
    const char *word = take_word(&rest);
    const command *known = find_command(word, strlen(word));
    if (!known) cli_note("there is no command %s", word);
    lathe_status status = (known ? known->run : command_help)(session, rest, error);
    free(copy);
    return status;
}

void chat_session_free(chat_session *session) {
    json_object_put(session->parameters);
    session->parameters = NULL;
    hub_model_free(&session->changed);
    buffer_free(&session->system);
}
