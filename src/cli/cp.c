/* lathe cp: gives a model another name. */
#include "base/error.h"
#include "cli/cli.h"
#include "cli/progress.h"

int command_cp(int argc, char **argv) {
    const cli_syntax syntax = {
        .operands = "MODEL NAME",
        .summary =
            "Stores MODEL under NAME as well. A stored model's files are shared, not copied.",
    };
    cli_arguments arguments;
    if (!cli_parse(&syntax, argc, argv, &arguments)) return arguments.exit_status;

    lathe_error error;
    hub_model model;
    if (hub_resolve(arguments.operands[0], &model, &error) != LATHE_OK) return cli_fail(&error);
    json_object *recipe = json_object_new_object();
    lathe_status status = recipe ? progress_create(arguments.operands[1], &model, recipe, &error)
                                 : FAIL_MEMORY(&error);
    json_object_put(recipe);
    hub_model_free(&model);
    if (status != LATHE_OK) return cli_fail(&error);
    printf("copied %s to %s\n", arguments.operands[0], arguments.operands[1]);
    return EXIT_SUCCESS;
}
