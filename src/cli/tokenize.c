/* lathe tokenize: standard input to token ids. */
#include <stdio.h>

#include "base/error.h"
#include "cli/cli.h"

static lathe_status print_ids(const lathe_tokenizer *tokenizer, const buffer *text, unsigned flags,
                              lathe_error *error) {
    lathe_token *tokens;
    size_t count;
    TRY(lathe_tokenize(tokenizer, text->data, text->length, flags, &tokens, &count, error));
    putchar('[');
    for (size_t i = 0; i < count; i++) printf("%s%d", i ? ", " : "", tokens[i]);
    puts("]");
    lathe_free(tokens);
    return LATHE_OK;
}

int command_tokenize(int argc, char **argv) {
    bool plain = false;
    const cli_syntax syntax = {
        .operands = "MODEL",
        .summary =
            "Turns standard input, byte for byte, into a JSON array of token ids. Adds no BOS\n"
            "or EOS, and needs only the model's tokenizer.",
        .options =
            (cli_option[]){{"plain", NULL, "treat spellings such as <|im_end|> as ordinary text",
                            .flag = &plain},
                           {0}},
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    lathe_error error;
    lathe_tokenizer *tokenizer = NULL;
    buffer text = {0};
    lathe_status status = cli_open_tokenizer(arguments.operands[0], &tokenizer, &error);
    if (status == LATHE_OK) status = cli_read_bytes(NULL, &text, &error);
    if (status == LATHE_OK)
        status = print_ids(tokenizer, &text, plain ? 0 : LATHE_TOKENIZE_CONTROL, &error);
    buffer_free(&text);
    lathe_tokenizer_free(tokenizer);
    return status == LATHE_OK ? EXIT_SUCCESS : cli_fail(&error);
}
