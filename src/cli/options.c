/* Parses a subcommand's arguments from its table of options, and prints its help from the same. */
#include <assert.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "cli/describe.h"

enum { OPTION_LIMIT = 64, FIRST_LONG_CODE = 256 };

typedef struct option_table {
    cli_option options[OPTION_LIMIT + 1]; /* [count], then one with no name */
    int count;
} option_table;

static const char *const DEVICES[] = {"auto", "cpu", "cuda", "mlx", NULL};
static const char *const KV_TYPES[] = {"f16", "q8", NULL};

/* Set while cli_describe runs a command. */
static cli_describer *describer;
static void *describer_context;

static void add_options(option_table *table, const cli_option *options) {
    for (; options && options->name; options++) {
        assert(table->count < OPTION_LIMIT);
        table->options[table->count++] = *options;
    }
}

static void add_model_options(option_table *table, cli_model_flags *flags) {
    const cli_option options[] = {
        {"device", "D", "auto, cpu, cuda or mlx (default: auto)", .text = &flags->device,
         .choices = DEVICES, .unlisted_choice = "reference"},
        {"threads", "N", "CPU threads (default: one for each core)", .integer = &flags->threads,
         .minimum = 1, .maximum = 1024},
        {"context", "N", "most tokens in a sequence (default: the model's own)",
         .integer = &flags->context, .minimum = 2, .maximum = 1 << 24},
        {"kv-type", "T", "f16, or q8 for a cache of half the size", .text = &flags->kv_type,
         .choices = KV_TYPES},
        {"memory-mb", "N", "memory for all models, on each device (default: what is free)",
         .integer = &flags->memory_mb, .minimum = 1, .maximum = 1e9},
        {"gpu-memory-mb", "N", "the same for the GPU alone", .integer = &flags->gpu_memory_mb,
         .minimum = 1, .maximum = 1e9},
        {"chat-template", "FILE", "a Jinja or Go template in place of the model's",
         .text = &flags->chat_template_path},
        {"cpu-experts", "N", "with a GPU, run N layers' experts on the CPU (default: as needed)",
         .integer = &flags->cpu_experts, .maximum = 1e6},
        {"cpu-layers", "N", "with a GPU, run N whole layers on the CPU (default: as needed)",
         .integer = &flags->cpu_layers, .maximum = 1e6},
        {0},
    };
    flags->cpu_experts = flags->cpu_layers = flags->checkpoint_mb = -1;
    add_options(table, options);
}

static void add_generation_options(option_table *table, cli_model_flags *flags) {
    const cli_option options[] = {
        {"reply-format", "NAME", "the markup of function calls, if the template does not show it",
         .text = &flags->reply_format},
        {"draft", "MODEL", "a draft head, or a smaller model of the family, to guess tokens with",
         .text = &flags->draft},
        {"no-draft-head", NULL, "do not guess tokens with the head that comes with the model",
         .flag = &flags->no_draft_head},
        {"no-lookup", NULL, "do not guess tokens by copying from the prompt",
         .flag = &flags->no_lookup},
        {"checkpoint-mb", "N", "memory for prefix reuse in sliding or recurrent layers; 0 for none",
         .integer = &flags->checkpoint_mb, .maximum = 1e7},
        {"cache-dir", "DIR", "keep cached prompts in this folder, for after a restart",
         .text = &flags->cache_dir},
        {"cache-dir-mb", "N", "the most to keep there (default: 10000)",
         .integer = &flags->cache_dir_mb, .minimum = 1, .maximum = 1e9},
        {0},
    };
    add_options(table, options);
}

static void add_adapter_option(option_table *table, cli_model_flags *flags) {
    const cli_option options[] = {
        {"lora", "PATH", "a LoRA adapter: PEFT's folder, or a GGUF file", .list = &flags->loras},
        {0},
    };
    add_options(table, options);
}

static void print_help(const char *command, const cli_syntax *syntax, const option_table *table) {
    printf("Usage: lathe %s %s%s[OPTION...]\n\n%s\n\nOptions:\n", command, syntax->operands,
           *syntax->operands ? " " : "", syntax->summary);
    for (int i = 0; i < table->count; i++) {
        const cli_option *option = &table->options[i];
        int width = option->letter ? printf("  -%c, ", option->letter) : printf("      ");
        width += printf("--%s %s", option->name, option->value_name ? option->value_name : "");
        printf("%*s %s\n", width < 28 ? 28 - width : 0, "", option->help);
    }
}

static bool is_in_range(const cli_option *option, double value) {
    return errno == 0 && value >= option->minimum && value <= option->maximum; /* false for NaN */
}

/* Returns what follows the number, or NULL. */
static const char *read_integer(const cli_option *option, const char *text, int64_t *value) {
    char *end;
    errno = 0;
    *value = strtoll(text, &end, 10);
    return end != text && is_in_range(option, (double)*value) ? end : NULL;
}

static bool read_integers(const cli_option *option, const char *text) {
    cli_integers *list = option->integers;
    for (list->count = 0; list->count < CLI_INTEGERS_LIMIT; text++) {
        text = read_integer(option, text, &list->items[list->count++]);
        if (!text || *text != ',') return text && !*text;
    }
    return false;
}

static bool read_numbers(const cli_option *option, const char *text) {
    if (option->integers) return read_integers(option, text);
    if (option->integer) {
        const char *rest = read_integer(option, text, option->integer);
        return rest && !*rest;
    }
    char *end;
    errno = 0;
    *option->number = strtod(text, &end);
    return end != text && !*end && is_in_range(option, *option->number);
}

static int set_choice(const char *command, const cli_option *option, const char *value) {
    const char *const *choice = option->choices;
    while (*choice && strcasecmp(value, *choice) != 0) choice++;
    *option->text = *choice ? *choice : option->unlisted_choice;
    if (*option->text && strcasecmp(value, *option->text) == 0) return EXIT_SUCCESS;
    char all[256] = "";
    for (choice = option->choices; *choice; choice++)
        snprintf(all + strlen(all), sizeof all - strlen(all), "%s%s",
                 !*all       ? ""
                 : choice[1] ? ", "
                             : " or ",
                 *choice);
    return cli_usage_error(command, "--%s takes %s, not \"%s\"", option->name, all, value);
}

static int set_option(const char *command, const cli_option *option, const char *value) {
    if (option->choices) return set_choice(command, option, value);
    if (option->flag) {
        *option->flag = true;
    } else if (option->text) {
        *option->text = value;
    } else if (option->list) {
        if (option->list->count == CLI_LIST_LIMIT)
            return cli_usage_error(command, "--%s may be given at most %d times", option->name,
                                   CLI_LIST_LIMIT);
        option->list->items[option->list->count++] = value;
    } else if (!read_numbers(option, value)) {
        const char *kind = option->integers  ? "a list such as 1,8 of whole numbers"
                           : option->integer ? "a whole number"
                                             : "a number";
        return cli_usage_error(command, "--%s takes %s from %.10g to %.10g, not \"%s\"",
                               option->name, kind, option->minimum, option->maximum, value);
    }
    return EXIT_SUCCESS;
}

/* By what getopt_long returned. */
static const cli_option *find_option(const option_table *table, int code) {
    if (code >= FIRST_LONG_CODE) return &table->options[code - FIRST_LONG_CODE];
    for (int i = 0; code && i < table->count; i++)
        if (table->options[i].letter == code) return &table->options[i];
    return NULL;
}

static int refuse_option(const option_table *table, int code, char **argv) {
    const cli_option *known = find_option(table, optopt);
    if (known)
        return cli_usage_error(argv[0], "--%s %s", known->name,
                               code == ':' ? "needs a value" : "takes no value");
    if (optopt)
        return cli_usage_error(
            argv[0], "there is no option -%c (put -- before text that starts with a dash)", optopt);
    return cli_usage_error(argv[0], "there is no option %s", argv[optind - 1]);
}

static int read_options(const option_table *table, int argc, char **argv) {
    struct option long_forms[OPTION_LIMIT + 1] = {0};
    char letters[2 * OPTION_LIMIT + 2] = ":";
    size_t length = 1;
    for (int i = 0; i < table->count; i++) {
        const cli_option *option = &table->options[i];
        long_forms[i] =
            (struct option){option->name, option->flag ? no_argument : required_argument, NULL,
                            FIRST_LONG_CODE + i};
        if (option->letter) letters[length++] = option->letter;
        if (option->letter && !option->flag) letters[length++] = ':';
    }
    for (int code; (code = getopt_long(argc, argv, letters, long_forms, NULL)) != -1;) {
        const cli_option *option = find_option(table, code);
        int status =
            option ? set_option(argv[0], option, optarg) : refuse_option(table, code, argv);
        if (status != EXIT_SUCCESS) return status;
    }
    return EXIT_SUCCESS;
}

cli_operand_range cli_operand_range_of(const cli_syntax *syntax) {
    cli_operand_range range = {0, 0};
    for (const char *at = syntax->operands; *at; at++) {
        if (at > syntax->operands && at[-1] != ' ') continue;
        range.fewest += *at != '[';
        range.most++;
    }
    if (strstr(syntax->operands, "...")) range.most = INT_MAX;
    return range;
}

static int check_operands(const char *command, const cli_syntax *syntax,
                          const cli_arguments *arguments) {
    cli_operand_range range = cli_operand_range_of(syntax);
    if (arguments->count < range.fewest)
        return cli_usage_error(command, "%s needs %s", command, syntax->operands);
    if (arguments->count > range.most)
        return cli_usage_error(command, "\"%s\" is one argument too many (quote text with spaces)",
                               arguments->operands[range.most]);
    return EXIT_SUCCESS;
}

bool cli_parse(const cli_syntax *syntax, int argc, char **argv, cli_arguments *arguments) {
    bool help = false;
    option_table table = {0};
    add_options(&table, syntax->options);
    if (syntax->model_flags) add_model_options(&table, syntax->model_flags);
    if (syntax->model_flags && syntax->generates)
        add_generation_options(&table, syntax->model_flags);
    if (syntax->model_flags && (syntax->generates || syntax->adapts))
        add_adapter_option(&table, syntax->model_flags);
    add_options(&table, (cli_option[]){{"help", NULL, "show this help", 'h', .flag = &help}, {0}});

    if (describer) {
        describer(syntax, table.options, describer_context);
        *arguments = (cli_arguments){0};
        return false;
    }
    *arguments = (cli_arguments){.exit_status = read_options(&table, argc, argv)};
    if (arguments->exit_status != EXIT_SUCCESS) return false;
    if (help) {
        print_help(argv[0], syntax, &table);
        return false;
    }
    arguments->operands = argv + optind;
    arguments->count = argc - optind;
    arguments->exit_status = check_operands(argv[0], syntax, arguments);
    return arguments->exit_status == EXIT_SUCCESS;
}

void cli_describe(const cli_command *command, cli_describer *describe, void *context) {
    describer = describe;
    describer_context = context;
    command->run(1, (char *[]){(char *)command->name, NULL});
    describer = NULL;
    describer_context = NULL;
}
