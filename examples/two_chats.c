/* Streams two conversations at once from one loaded model.
 *
 *     two_chats MODEL
 *
 * Each conversation has a thread. The model batches their requests, and a second turn reuses what
 * the first left in the cache. */
#include <json-c/json.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "lathe.h"

enum { TURNS = 2, REPLY_TOKENS = 24 };

typedef struct chat {
    const char *name;
    const char *questions[TURNS];
    lathe_model *model;
    lathe_error error;
} chat;

static void add_message(json_object *messages, const char *role, const char *content) {
    json_object *message = json_object_new_object();
    json_object_object_add(message, "role", json_object_new_string(role));
    json_object_object_add(message, "content", json_object_new_string(content));
    json_object_array_add(messages, message);
}

/* Prints the text as it comes, under the chat's name whenever the speaker changes. */
static void show(const chat *c, const char *text) {
    static const char *speaker;
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&lock);
    if (speaker != c->name) printf("%s[%s] ", speaker ? "\n" : "", c->name);
    speaker = c->name;
    fputs(text, stdout);
    fflush(stdout);
    pthread_mutex_unlock(&lock);
}

/* Streams the reply to the conversation in `variables`, and copies it to `reply`. */
static void answer(chat *c, const char *variables, FILE *reply) {
    lathe_request request;
    lathe_request_init(c->model, &request, sizeof request);
    request.temperature = 0;
    request.max_tokens = REPLY_TOKENS;

    lathe_token *prompt = NULL;
    if (lathe_chat_prompt(lathe_model_tokenizer(c->model), variables, &prompt,
                          &request.prompt_count, &c->error) != LATHE_OK)
        return;
    request.prompt = prompt;
    lathe_stream *stream = NULL;
    lathe_status status = lathe_generate(c->model, &request, &stream, &c->error);
    lathe_free(prompt);
    if (status != LATHE_OK) return;

    const lathe_event *event = lathe_stream_next(stream, -1);
    for (; event->kind != LATHE_EVENT_END; event = lathe_stream_next(stream, -1)) {
        if (event->text_length > 0) show(c, event->text);
        fputs(event->text, reply);
    }
    if (event->error) c->error = *event->error;
    fprintf(stderr, "(%s: %d of %d prompt tokens were cached)\n", c->name,
            (int)event->cached_tokens, (int)event->prompt_tokens);
    lathe_stream_free(stream);
}

static void *converse(void *argument) {
    chat *c = argument;
    json_object *variables = json_object_new_object();
    json_object *messages = json_object_new_array();
    json_object_object_add(variables, "messages", messages);
    for (int turn = 0; turn < TURNS && c->error.status == LATHE_OK; turn++) {
        char *text = NULL;
        size_t length = 0;
        FILE *reply = open_memstream(&text, &length);
        if (!reply) {
            c->error = (lathe_error){LATHE_ERROR_MEMORY, "out of memory"};
            break;
        }
        add_message(messages, "user", c->questions[turn]);
        answer(c, json_object_to_json_string(variables), reply);
        if (fclose(reply) == 0) add_message(messages, "assistant", text);
        free(text);
    }
    json_object_put(variables);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: two_chats MODEL\n");
        return 2;
    }
    lathe_model *model = NULL;
    lathe_error error;
    if (lathe_model_load(argv[1], NULL, &model, &error) != LATHE_OK) {
        fprintf(stderr, "two_chats: %s\n", error.message);
        return 1;
    }
    chat first = {"A", {"What is the capital of France?", "And of Italy?"}, model, {0}};
    chat second = {"B", {"What is the largest planet?", "And the smallest?"}, model, {0}};
    pthread_t thread;
    if (pthread_create(&thread, NULL, converse, &first) == 0) {
        converse(&second);
        pthread_join(thread, NULL);
        error = first.error.status != LATHE_OK ? first.error : second.error;
    } else {
        error = (lathe_error){LATHE_ERROR_IO, "cannot start a thread"};
    }
    putchar('\n');
    lathe_model_free(model);
    if (error.status != LATHE_OK) fprintf(stderr, "two_chats: %s\n", error.message);
    return error.status != LATHE_OK;
}
