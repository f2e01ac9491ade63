/* The rules for a schema's values, as a style writes them. */
#pragma once

#include "text/grammar/compiler.h"

enum { SCHEMA_MAX_BYTES = 1 << 20 };

/* `schema` is JSON text. */
rule_id value_compile(compiler *c, const char *schema, const grammar_style *style);
