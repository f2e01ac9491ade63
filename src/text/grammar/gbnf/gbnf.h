/* Grammars in GBNF, llama.cpp's notation. */
#pragma once

#include "text/grammar/compiler.h"

enum { GBNF_MAX_BYTES = 1 << 20 };

rule_id gbnf_compile(compiler *c, const char *source);
