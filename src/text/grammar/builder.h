/* From a builder's record to rules. */
#pragma once

#include "text/grammar/compiler.h"

/* The builder has not run out of memory. */
rule_id builder_compile(compiler *c, const grammar_builder *builder, grammar_part root);
