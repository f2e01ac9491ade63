#include "hub/modelfile.h"

#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <utf8proc.h>

#include "base/common.h"
#include "base/json.h"
#include "base/json_edit.h"
#include "base/sampling_settings.h"
#include "hub/parameters.h"

#define BLANKS " \t"
#define TRIPLE "\"\"\""

/* The list under `key`, which is made if need be; or NULL. */
static json_object *list_at(json_object *object, const char *key) {
    if (!json_get_array(object, key)) json_edit_set(object, key, json_object_new_array(), NULL);
    return json_get_array(object, key);
}

static lathe_status add_to_list(json_object *object, const char *key, const char *text,
                                lathe_error *error) {
    json_object *list = list_at(object, key);
    return list ? json_edit_append(list, json_object_new_string(text), error) : FAIL_MEMORY(error);
}

/* ---- Parameters ---- */

typedef enum parameter_kind { UNKNOWN, WHOLE, FRACTION, SWITCH } parameter_kind;

static bool is_among(const char *word, const char *words) {
    size_t length = strlen(word);
    for (const char *at = words; length && *at; at += strcspn(at, " "), at += *at == ' ')
        if (strncasecmp(at, word, length) == 0 && (at[length] == ' ' || !at[length])) return true;
    return false;
}

/* Those that Ollama has or once had, beside the sampling settings. */
static parameter_kind kind_of(const char *name) {
    if (is_among(name, "num_ctx num_predict seed num_keep num_batch num_gpu main_gpu num_thread "
                       "num_gqa draft_num_predict"))
        return WHOLE;
    if (is_among(name, "tfs_z")) return FRACTION;
    return is_among(name, "use_mmap use_mlock penalize_newline low_vram f16_kv logits_all "
                          "vocab_only numa")
               ? SWITCH
               : UNKNOWN;
}

static bool is_only_a_comment(const char *rest) {
    rest += strspn(rest, BLANKS);
    return !*rest || *rest == '\n' || *rest == '#';
}

static lathe_status read_number(const char *name, const char *text, bool is_whole,
                                json_object **value, lathe_error *error) {
    char *end, *whole_end, spelling[32];
    double number = strtod(text, &end);
    errno = 0;
    long long whole = strtoll(text, &whole_end, 10);
    bool is_exact = whole_end == end && !errno;
    if (end == text || !is_only_a_comment(end) || !isfinite(number) ||
        (is_whole && !is_exact && (number != floor(number) || fabs(number) > 0x1p53)))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is \"%.60s\", but must be a %s", name, text,
                    is_whole ? "whole number" : "number, such as 0.7");
    snprintf(spelling, sizeof spelling, "%.9g", number);
    *value = is_whole ? json_object_new_int64(is_exact ? whole : (int64_t)number)
                      : json_object_new_double_s(number, spelling);
    return LATHE_OK;
}

static lathe_status set_switch(json_object *parameters, const char *name, const char *text,
                               lathe_error *error) {
    char word[8] = "";
    int end = 0;
    if (sscanf(text, "%7[a-zA-Z01]%n", word, &end) != 1 || !is_only_a_comment(text + end) ||
        !is_among(word, "true t 1 false f 0"))
        return FAIL(error, LATHE_ERROR_ARGUMENT, "%s is \"%.60s\", but must be true or false", name,
                    text);
    return json_edit_set(parameters, name, json_object_new_boolean(is_among(word, "true t 1")),
                         error);
}

lathe_status modelfile_set_parameter(json_object *parameters, const char *typed, const char *text,
                                     lathe_error *error) {
    char name[64] = "";
    for (size_t i = 0; typed[i] && i + 1 < sizeof name; i++)
        name[i] = (char)(typed[i] >= 'A' && typed[i] <= 'Z' ? typed[i] - 'A' + 'a' : typed[i]);
    if (strcmp(name, "stop") == 0) return add_to_list(parameters, name, text, error);
    sampling_key key = 0;
    while (key < SAMPLING_KEYS && strcmp(name, SAMPLING_SETTINGS[key].json_name) != 0) key++;
    const sampling_setting *sampling = key < SAMPLING_KEYS ? &SAMPLING_SETTINGS[key] : NULL;
    parameter_kind kind = !sampling ? kind_of(name) : sampling->is_integer ? WHOLE : FRACTION;
    if (kind == UNKNOWN)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "there is no parameter \"%s\"; the usual ones are temperature, top_k, top_p, "
                    "min_p, repeat_penalty, seed, stop, num_ctx and num_predict",
                    name);
    if (kind == SWITCH) return set_switch(parameters, name, text, error);
    json_object *value;
    TRY(read_number(name, text, kind == WHOLE, &value, error));
    TRY(json_edit_set(parameters, name, value, error));
    return parameters_check_ranges(parameters, error);
}

/* ---- From bytes to UTF-8 whose lines end in "\n" ---- */

/* Each returns the character's bytes, and gives a negative one for bytes that are none. */
static size_t read_utf16(const uint8_t *at, size_t left, bool is_big, int32_t *character) {
    int32_t units[2] = {-1, -1};
    for (size_t i = 0; i < 2 && 2 * i + 1 < left; i++)
        units[i] = at[2 * i + !is_big] << 8 | at[2 * i + is_big];
    bool is_pair = units[0] >> 10 == 0x36 && units[1] >> 10 == 0x37;
    *character = is_pair ? 0x10000 + ((units[0] & 0x3ff) << 10 | (units[1] & 0x3ff)) : units[0];
    if (!utf8proc_codepoint_valid(*character)) *character = -1;
    return is_pair ? 4 : 2;
}

static lathe_status decode(const char *text, size_t length, buffer *out, lathe_error *error) {
    const uint8_t *bytes = (const uint8_t *)text;
    bool is_big = length >= 2 && bytes[0] == 0xfe && bytes[1] == 0xff;
    bool is_utf16 = is_big || (length >= 2 && bytes[0] == 0xff && bytes[1] == 0xfe);
    int32_t character, previous = 0;
    buffer_append_string(out, "");
    for (size_t at = 0, line = 1; at < length; previous = character) {
        at += is_utf16 ? read_utf16(bytes + at, length - at, is_big, &character)
                       : (size_t)utf8proc_iterate(bytes + at, (utf8proc_ssize_t)(length - at),
                                                  &character);
        if (character <= 0)
            return FAIL(error, LATHE_ERROR_ARGUMENT, "line %zu is not UTF-8 text; save it as UTF-8",
                        line);
        if ((character == 0xfeff && !previous) || (character == '\n' && previous == '\r')) continue;
        uint8_t encoded[4];
        buffer_append(out, encoded,
                      (size_t)utf8proc_encode_char(character == '\r' ? '\n' : character, encoded));
        line += character == '\n' || character == '\r';
    }
    return out->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

/* ---- Instructions ---- */

static const char INSTRUCTIONS[] =
    "FROM PARAMETER TEMPLATE SYSTEM MESSAGE ADAPTER DRAFT RENDERER PARSER LICENSE REQUIRES";

typedef struct word {
    char text[64];
} word;

/* A no-break space comes with text that was copied from a web page. */
static const char *skip_blanks(const char *at) {
    for (at += strspn(at, BLANKS); strncmp(at, "\xc2\xa0", 2) == 0;)
        at += 2 + strspn(at + 2, BLANKS);
    return at;
}

static word take_word(const char **at) {
    word taken = {""};
    const char *end = *at;
    while (*end && *end != '\n' && skip_blanks(end) == end) end++;
    memcpy(taken.text, *at, (size_t)min64(end - *at, sizeof taken.text - 1));
    *at = skip_blanks(end);
    return taken;
}

static const char *line_end(const char *at) { return at + strcspn(at, "\n"); }

static bool starts_instruction(const char *at) {
    at += strspn(at, BLANKS "\n");
    word first = take_word(&at);
    bool is_upper = !first.text[strspn(first.text, "ABCDEFGHIJKLMNOPQRSTUVWXYZ")];
    return !*first.text || *first.text == '#' || (is_upper && is_among(first.text, INSTRUCTIONS));
}

/* As in Ollama, a value's closing quote is the first that ends a line. Here a comment may follow
 * it, if that cannot be part of the text. NULL if there is none. */
static const char *find_closing(const char *start, const char *quote) {
    size_t width = strlen(quote);
    const char *first = strstr(start, quote);
    for (const char *at = first; at; at = strstr(at + 1, quote)) {
        const char *rest = skip_blanks(at + width);
        if (!*rest || *rest == '\n') return at;
        bool may_comment = width > 1 || (at == first && starts_instruction(line_end(at)));
        if (*rest == '#' && rest > at + width && may_comment) return at;
    }
    return NULL;
}

/* Such as: SYSTEM "Less" is more. Ollama would read on into the next instructions. */
static bool only_starts_with_a_quote(const char *at) {
    const char *end = line_end(at), *closing = find_closing(at + 1, "\"");
    int quotes = 0;
    for (; at < end; at++) quotes += *at == '"';
    return quotes % 2 == 0 && !(closing && closing < end) && starts_instruction(end);
}

/* Moves `*at` to the end of the value's last line. */
static lathe_status take_value(const char **at, buffer *value, lathe_error *error) {
    const char *start = *at, *end = line_end(start);
    const char *quote = strncmp(start, TRIPLE, 3) == 0                      ? TRIPLE
                        : *start == '"' && !only_starts_with_a_quote(start) ? "\""
                                                                            : NULL;
    if (quote) {
        start += strlen(quote);
        end = find_closing(start, quote);
        if (!end)
            return FAIL(error, LATHE_ERROR_ARGUMENT, "no line ends with the closing %s", quote);
    }
    *at = line_end(end);
    while (!quote && end > start && strchr(BLANKS, end[-1])) end--;
    if (!quote && end == start)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the value is missing; it starts on this line");
    buffer_truncate(value, 0);
    buffer_append(value, start, (size_t)(end - start));
    return value->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

static lathe_status add_message(json_object *recipe, const char *typed, const char *content,
                                lathe_error *error) {
    static const char *const ROLES[] = {"system", "user", "assistant", NULL};
    const char *const *role = ROLES;
    while (*role && strcasecmp(*role, typed) != 0) role++;
    if (!*role)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "a MESSAGE's role is system, user or assistant, not \"%s\"", typed);
    json_object *list = list_at(recipe, "messages");
    if (!list) return FAIL_MEMORY(error);
    json_object *message = json_object_new_object();
    TRY(json_edit_append(list, message, error));
    TRY(json_edit_set(message, "role", json_object_new_string(*role), error));
    return json_edit_set(message, "content", json_object_new_string(content), error);
}

/* Of a value that is a name or a path. */
static void cut_comment(buffer *value) {
    for (char *mark = value->data; (mark = strchr(mark, '#')); mark++) {
        if (mark == value->data || !strchr(BLANKS, mark[-1])) continue;
        while (mark > value->data && strchr(BLANKS, mark[-1])) mark--;
        buffer_truncate(value, (size_t)(mark - value->data));
        return;
    }
}

static lathe_status read_instruction(const char **at, json_object *recipe, buffer *value,
                                     lathe_error *error) {
    word key = take_word(at), operand = {""};
    if (!is_among(key.text, INSTRUCTIONS))
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "\"%s\" is none of %s; put a text of several lines between triple quotes",
                    key.text, INSTRUCTIONS);
    for (char *letter = key.text; *letter; letter++) *letter |= 'a' - 'A';
    if (is_among(key.text, "parameter message")) operand = take_word(at);
    bool is_quoted = **at == '"';
    TRY(take_value(at, value, error));
    if (!is_quoted && is_among(key.text, "from adapter draft renderer parser")) cut_comment(value);

    if (!strcmp(key.text, "message")) return add_message(recipe, operand.text, value->data, error);
    if (!strcmp(key.text, "parameter"))
        return modelfile_set_parameter(json_get(recipe, "parameters"), operand.text, value->data,
                                       error);
    if (is_among(key.text, "from adapter draft license"))
        return add_to_list(recipe, key.text, value->data, error);
    return json_edit_set(recipe, key.text, json_object_new_string(value->data), error);
}

static lathe_status read_lines(const char *text, json_object *recipe, lathe_error *error) {
    buffer value = {0};
    lathe_status status = LATHE_OK;
    for (const char *at = text; status == LATHE_OK && *(at = skip_blanks(at));) {
        const char *start = at;
        if (*at == '#' || *at == '\n')
            at = *at == '#' ? line_end(at) : at + 1;
        else
            status = read_instruction(&at, recipe, &value, error);
        if (status != LATHE_ERROR_ARGUMENT) continue;
        size_t line = 1;
        while (start > text) line += *--start == '\n';
        error_prefix(error, "line %zu", line);
    }
    buffer_free(&value);
    TRY(status);
    if (json_get(recipe, "from")) return LATHE_OK;
    return FAIL(error, LATHE_ERROR_ARGUMENT,
                "there is no FROM line, to name the model to start from");
}

lathe_status modelfile_parse(const char *text, size_t length, json_object **recipe,
                             lathe_error *error) {
    *recipe = json_object_new_object();
    if (!*recipe) return FAIL_MEMORY(error);
    TRY(json_edit_set(*recipe, "parameters", json_object_new_object(), error));
    buffer decoded = {0};
    lathe_status status = decode(text, length, &decoded, error);
    if (status == LATHE_OK) status = read_lines(decoded.data, *recipe, error);
    buffer_free(&decoded);
    return status;
}

/* ---- Writing ---- */

static json_object *parse_part(buffer *out, const char *text) {
    json_object *parsed = NULL;
    if (text)
        out->failed |= json_parse_text(text, strlen(text), &parsed, NULL) == LATHE_ERROR_MEMORY;
    return parsed;
}

static void write_instruction(buffer *out, const char *key, const char *operand,
                              const char *value) {
    if (!value) return;
    size_t length = strlen(value);
    bool is_plain = length && !strpbrk(value, "\n\"#") && skip_blanks(value) == value &&
                    !strchr(BLANKS, value[length - 1]);
    const char *quote = is_plain ? "" : TRIPLE;
    buffer_printf(out, "%s %s%s%s%s%s\n", key, operand, *operand ? " " : "", quote, value, quote);
}

static void write_parameters(buffer *out, const char *text, bool as_table) {
    json_object *parameters = parse_part(out, text);
    size_t start = out->length;
    json_object_iter member;
    if (json_object_is_type(parameters, json_type_object)) {
        json_object_object_foreachC(parameters, member) {
            bool is_list = json_object_is_type(member.val, json_type_array);
            for (size_t i = 0; i < (is_list ? json_length(member.val) : 1); i++) {
                json_object *value =
                    is_list ? json_object_array_get_idx(member.val, i) : member.val;
                const char *json =
                    json_object_to_json_string_ext(value, JSON_C_TO_STRING_NOSLASHESCAPE);
                out->failed |= !json;
                if (!as_table)
                    write_instruction(out, "PARAMETER", member.key, json_object_get_string(value));
                else if (json)
                    buffer_printf(out, "%s%-30s %s", out->length > start ? "\n" : "", member.key,
                                  json);
            }
        }
    }
    json_object_put(parameters);
}

void modelfile_list_parameters(buffer *out, const char *parameters) {
    write_parameters(out, parameters, true);
}

void modelfile_write(buffer *out, const hub_model *model, const char *base) {
    const lathe_model_files *files = model->files;
    write_instruction(out, "FROM", "", base);
    if (files->adapter) buffer_append_string(out, "# It has an ADAPTER, which FROM brings.\n");
    if (files->draft) buffer_append_string(out, "# It has a DRAFT, which FROM brings.\n");
    write_instruction(out, "TEMPLATE", "", files->go_template);
    write_instruction(out, "RENDERER", "", files->renderer);
    write_instruction(out, "PARSER", "", files->parser);
    write_instruction(out, "SYSTEM", "", files->system);
    write_parameters(out, files->parameters, false);
    json_object *messages = parse_part(out, files->messages);
    for (size_t i = 0; i < json_length(messages); i++) {
        const json_object *message = json_object_array_get_idx(messages, i);
        write_instruction(out, "MESSAGE", json_get_string(message, "role", ""),
                          json_get_string(message, "content", ""));
    }
    json_object_put(messages);
    write_instruction(out, "LICENSE", "", model->license);
}
