/* What the engine asks of a tokenizer: stop tokens, and a reply's text as it streams. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/common.h"
#include "text/tokenizer/tokenizer.h"

enum {
    BOS,
    EOS,
    SPACE,
    LETTER,
    SPACED_LETTER,
    COLON,
    BYTE_F0,
    BYTE_9F,
    BYTE_A6,
    BYTE_99, /* the llama emoji */
    END_OF_TURN,
    THINK,
    FIRST_LISTED_STOP,
    SECOND_LISTED_STOP,
    TOKEN_COUNT
};

static const struct {
    const char *name, *text;
} FILES[] = {
    {"tokenizer.json",
     "{\"pre_tokenizer\": {\"type\": \"Metaspace\", \"split\": false},"
     " \"decoder\": {\"type\": \"Metaspace\"},"
     " \"model\": {\"byte_fallback\": true, \"merges\": [\"▁ a\"], \"vocab\": {"
     "  \"<s>\": 0, \"</s>\": 1, \"▁\": 2, \"a\": 3, \"▁a\": 4, \":\": 5, \"<0xF0>\": 6,"
     "  \"<0x9F>\": 7, \"<0xA6>\": 8, \"<0x99>\": 9, \"y\": 12, \"z\": 13}},"
     " \"added_tokens\": [{\"id\": 10, \"content\": \"<|im_end|>\"},"
     "  {\"id\": 11, \"content\": \"<think>\"}]}"},
    {"tokenizer_config.json", "{\"bos_token\": \"<s>\", \"eos_token\": {\"content\": \"</s>\"},"
                              " \"chat_template\": \"{{ bos_token + messages[0].content }} a:\"}"},
    {"generation_config.json", "{\"eos_token_id\": [12, 9999]}"},
    {"config.json", "{\"eos_token_id\": 13}"},
};

typedef struct fixture {
    model_file *source;
    lathe_tokenizer *tokenizer;
    char folder[32];
} fixture;

static int set_up(void **state) {
    static fixture shared = {.folder = "/tmp/lathe-text-XXXXXX"};
    if (!mkdtemp(shared.folder) || chdir(shared.folder) != 0) return -1;
    for (size_t i = 0; i < COUNT_OF(FILES); i++) {
        FILE *file = fopen(FILES[i].name, "w");
        if (!file) return -1;
        fputs(FILES[i].text, file);
        fclose(file);
    }
    *state = &shared;
    return model_file_open(shared.folder, &shared.source, NULL) ||
           tokenizer_load(shared.source, NULL, &shared.tokenizer, NULL);
}

static int tear_down(void **state) {
    fixture *shared = *state;
    lathe_tokenizer_free(shared->tokenizer);
    model_file_free(shared->source);
    for (size_t i = 0; i < COUNT_OF(FILES); i++) unlink(FILES[i].name);
    return rmdir(shared->folder);
}

static const lathe_tokenizer *tokenizer_of(void **state) { return ((fixture *)*state)->tokenizer; }

static void expect_chunk(text_decoder *decoder, lathe_token token, const char *expected) {
    buffer text = {0};
    text_decoder_push(decoder, token, &text);
    assert_string_equal(text.data ? text.data : "", expected);
    buffer_free(&text);
}

static void stops_come_from_every_file(void **state) {
    assert_int_equal(tokenizer_size(tokenizer_of(state)), TOKEN_COUNT);
    for (lathe_token token = -1; token <= TOKEN_COUNT; token++) {
        bool is_stop = token == EOS || token == END_OF_TURN || token == FIRST_LISTED_STOP ||
                       token == SECOND_LISTED_STOP;
        assert_int_equal(tokenizer_is_stop(tokenizer_of(state), token), is_stop);
    }
}

static void a_character_waits_for_its_last_byte(void **state) {
    text_decoder decoder;
    text_decoder_start(&decoder, tokenizer_of(state), NULL, 0);
    expect_chunk(&decoder, BYTE_F0, "");
    expect_chunk(&decoder, BYTE_9F, "");
    expect_chunk(&decoder, BYTE_A6, "");
    expect_chunk(&decoder, BYTE_99, "🦙");
}

static void invalid_bytes_are_replaced(void **state) {
    text_decoder decoder;
    text_decoder_start(&decoder, tokenizer_of(state), NULL, 0);
    expect_chunk(&decoder, BYTE_99, "\uFFFD");
    expect_chunk(&decoder, BYTE_F0, "");
    expect_chunk(&decoder, BYTE_9F, "");
    expect_chunk(&decoder, LETTER, "\uFFFDa");
    expect_chunk(&decoder, BYTE_F0, "");
    buffer text = {0};
    text_decoder_flush(&decoder, &text);
    assert_string_equal(text.data, "\uFFFD");
    buffer_free(&text);
}

static void control_tokens_and_padding_give_no_text(void **state) {
    text_decoder decoder;
    text_decoder_start(&decoder, tokenizer_of(state), NULL, 0);
    expect_chunk(&decoder, BOS, "");
    expect_chunk(&decoder, END_OF_TURN, "");
    expect_chunk(&decoder, TOKEN_COUNT + 7, "");
    expect_chunk(&decoder, THINK, "<think>");
}

static void only_a_new_text_loses_its_leading_space(void **state) {
    const lathe_tokenizer *tokenizer = tokenizer_of(state);
    lathe_token *chat;
    size_t count;
    const char *variables = "{\"messages\": [{\"role\": \"user\", \"content\": \"a\"}]}";
    assert_int_equal(lathe_chat_prompt(tokenizer, variables, &chat, &count, NULL), LATHE_OK);
    text_decoder decoder;
    text_decoder_start(&decoder, tokenizer, chat, count);
    expect_chunk(&decoder, SPACED_LETTER, "a");
    expect_chunk(&decoder, SPACED_LETTER, " a");
    free(chat);

    const lathe_token raw[] = {BOS, SPACED_LETTER};
    text_decoder_start(&decoder, tokenizer, raw, 2);
    expect_chunk(&decoder, SPACED_LETTER, " a");
    text_decoder_start(&decoder, tokenizer, raw, 1);
    expect_chunk(&decoder, SPACED_LETTER, "a");
}

static void a_given_template_replaces_the_models_own(void **state) {
    const model_file *source = ((fixture *)*state)->source;
    lathe_tokenizer *tokenizer;
    assert_int_equal(tokenizer_load(source, "{% if %}", &tokenizer, NULL), LATHE_ERROR_ARGUMENT);
    assert_int_equal(tokenizer_load(source, "mine", &tokenizer, NULL), LATHE_OK);
    assert_string_equal(lathe_chat_template(tokenizer), "mine");
    lathe_tokenizer_free(tokenizer);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stops_come_from_every_file),
        cmocka_unit_test(a_character_waits_for_its_last_byte),
        cmocka_unit_test(invalid_bytes_are_replaced),
        cmocka_unit_test(control_tokens_and_padding_give_no_text),
        cmocka_unit_test(only_a_new_text_loses_its_leading_space),
        cmocka_unit_test(a_given_template_replaces_the_models_own),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
