/* Foresees where later requests will branch off a prompt. */
#pragma once

#include "engine/cache/sequence.h"

/* Adds branch points at the ends of the first and the last two messages, and a few in between. */
void branch_points_foresee(sequence *prompt, const lathe_tokenizer *tokenizer);
