#include "cli/terminal_chat.h"

#include <histedit.h>
#include <locale.h>
#include <stdio.h>
#include <string.h>
#include <wchar.h>

#include "base/error.h"
#include "cli/cli.h"

/* While this mode is on, a terminal puts marks around pasted text. */
#define PASTE_MODE_ON "\033[?2004h"
#define PASTE_MODE_OFF "\033[?2004l"
#define PASTE_START L"\033[200~"
#define PASTE_END L"\033[201~"
#define QUOTES "\"\"\""

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = 1;
}

static char *prompt_for(EditLine *editor) {
    void *message = NULL;
    el_get(editor, EL_CLIENTDATA, &message);
    return message && ((const buffer *)message)->length ? "... " : ">>> ";
}

/* Inserts a paste whole, so that its newlines do not send it and its tabs stay tabs. */
static unsigned char insert_paste(EditLine *editor, wint_t key) {
    (void)key;
    const wchar_t *end = PASTE_END;
    size_t matched = 0;
    wchar_t character, previous = 0;
    for (; end[matched] && el_wgetc(editor, &character) == 1; previous = character) {
        matched = character == end[matched] ? matched + 1 : character == end[0];
        if (matched || (character == L'\n' && previous == L'\r')) continue;
        el_winsertstr(editor, (wchar_t[]){character == L'\r' ? L'\n' : character, 0});
    }
    return CC_REFRESH;
}

static void configure(EditLine *editor, History *lines, buffer *message) {
    HistEvent event;
    history(lines, &event, H_SETSIZE, 1000);
    el_set(editor, EL_HIST, history, lines);
    el_set(editor, EL_EDITOR, "emacs");
    el_set(editor, EL_SIGNAL, 1); /* restores the terminal when a signal comes */
    el_set(editor, EL_CLIENTDATA, message);
    el_set(editor, EL_PROMPT, prompt_for);
    el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", NULL);
    el_set(editor, EL_BIND, "^R", "em-inc-search-prev", NULL);
    el_set(editor, EL_BIND, "\033[3~", "ed-delete-next-char", NULL);
    el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert pasted text", insert_paste);
    el_wset(editor, EL_BIND, PASTE_START, L"insert-paste", NULL);
    el_source(editor, NULL); /* the user's ~/.editrc */
}

/* As in Ollama, triple quotes that start a message or a system prompt last until a line ends so. */
static bool is_in_quotes(const buffer *message) {
    static const char command[] = "/set system ";
    const char *text = message->length ? message->data : "";
    if (strncmp(text, command, strlen(command)) == 0) text += strlen(command);
    size_t length = strlen(text), width = strlen(QUOTES);
    return strncmp(text, QUOTES, width) == 0 &&
           (length < 2 * width || strcmp(text + length - width, QUOTES) != 0);
}

/* False at the end of input. Ctrl-C gives an empty message. */
static bool read_message(EditLine *editor, buffer *message) {
    buffer_truncate(message, 0);
    for (;;) {
        int count;
        interrupted = 0;
        fputs(PASTE_MODE_ON, stderr);
        const char *line = el_gets(editor, &count);
        fputs(PASTE_MODE_OFF, stderr);
        if (!line) {
            fputc('\n', stderr);
            buffer_truncate(message, 0);
            return interrupted;
        }
        size_t length = strlen(line);
        length -= length && line[length - 1] == '\n';
        bool continues = !is_in_quotes(message) && length && line[length - 1] == '\\';
        buffer_append(message, line, length - continues);
        if (!continues && !is_in_quotes(message)) return !message->failed;
        buffer_append_string(message, "\n");
    }
}

static lathe_status take_turns(chat_session *session, EditLine *editor, History *lines,
                               buffer *message, lathe_error *error) {
    while (read_message(editor, message) && !ferror(stdout)) {
        char *text = message->data;
        if (!message->length || !text[strspn(text, " \t\n")]) continue;
        HistEvent event;
        if (!session->forgets_lines) history(lines, &event, H_ENTER, text);
        bool is_quoted = strncmp(text, QUOTES, strlen(QUOTES)) == 0;
        if (is_quoted && !is_in_quotes(message)) {
            buffer_truncate(message, message->length - strlen(QUOTES));
            text += strlen(QUOTES);
        }
        lathe_status status = !is_quoted && chat_is_command(text)
                                  ? chat_run_command(session, text, error)
                                  : conversation_answer(session->chat, text, error);
        if (session->has_ended) return status;
        if (status != LATHE_OK) cli_fail(error);
        fputc('\n', stderr);
    }
    return message->failed ? FAIL_MEMORY(error) : LATHE_OK;
}

lathe_status terminal_chat(chat_session *session, lathe_error *error) {
    /* Models read UTF-8, and in the "C" locale of a container libedit would drop it. */
    if (!setlocale(LC_CTYPE, "C.UTF-8")) setlocale(LC_CTYPE, "");
    /* Without SA_RESTART, so that Ctrl-C also ends the read of a line. */
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt}, NULL);
    session->chat->interrupted = &interrupted;

    EditLine *editor = el_init("lathe", stdin, stderr, stderr);
    History *lines = history_init();
    buffer message = {0};
    lathe_status status = editor && lines ? LATHE_OK : FAIL_MEMORY(error);
    if (status == LATHE_OK) {
        configure(editor, lines, &message);
        fputs("Type a message. /help lists the commands, and Ctrl-D leaves.\n", stderr);
        status = take_turns(session, editor, lines, &message, error);
    }
    if (editor) el_end(editor);
    if (lines) history_end(lines);
    buffer_free(&message);
    return status;
}
