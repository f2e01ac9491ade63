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

static const char HELP[] = "  \\ at a line's end  continue on the next line\n"
                           "  /clear             forget the conversation\n"
                           "  /bye or Ctrl-D     leave\n"
                           "  Ctrl-C             stop the reply, or discard the line\n";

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
        bool continues = length && line[length - 1] == '\\';
        buffer_append(message, line, length - continues);
        if (!continues) return !message->failed;
        buffer_append_string(message, "\n");
    }
}

/* The word of a message such as "/clear", with any spaces around it; or else "". */
typedef struct command_word {
    char text[32];
} command_word;

static command_word find_command(const char *message) {
    command_word word;
    int end = 0;
    if (sscanf(message, " /%31[a-zA-Z?] %n", word.text, &end) != 1 || message[end]) *word.text = 0;
    return word;
}

static void take_turns(conversation *chat, EditLine *editor, History *lines, buffer *message) {
    while (read_message(editor, message) && !ferror(stdout)) {
        const char *text = message->data;
        if (!message->length || !text[strspn(text, " \t\n")]) continue;
        HistEvent event;
        history(lines, &event, H_ENTER, text);
        command_word found = find_command(text);
        const char *word = found.text;
        if (!strcmp(word, "bye") || !strcmp(word, "exit") || !strcmp(word, "quit")) return;
        lathe_error error;
        if (!strcmp(word, "clear")) {
            conversation_clear(chat);
            cli_note("cleared the conversation");
        } else if (*word) {
            if (strcmp(word, "help") != 0 && strcmp(word, "?") != 0)
                cli_note("there is no command /%s", word);
            fputs(HELP, stderr);
        } else if (conversation_answer(chat, text, &error) != LATHE_OK) {
            cli_fail(&error);
        }
        fputc('\n', stderr);
    }
}

lathe_status terminal_chat(conversation *chat, lathe_error *error) {
    /* Models read UTF-8, and in the "C" locale of a container libedit would drop it. */
    if (!setlocale(LC_CTYPE, "C.UTF-8")) setlocale(LC_CTYPE, "");
    /* Without SA_RESTART, so that Ctrl-C also ends the read of a line. */
    sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt}, NULL);
    chat->interrupted = &interrupted;

    EditLine *editor = el_init("lathe", stdin, stderr, stderr);
    History *lines = history_init();
    buffer message = {0};
    if (editor && lines) {
        configure(editor, lines, &message);
        fputs("Type a message. /help lists the commands, and Ctrl-D leaves.\n", stderr);
        take_turns(chat, editor, lines, &message);
    }
    lathe_status status = editor && lines && !message.failed ? LATHE_OK : FAIL_MEMORY(error);
    if (editor) el_end(editor);
    if (lines) history_end(lines);
    buffer_free(&message);
    return status;
}
