/* Foresees where later requests will branch off a prompt. */
#pragma once

#include "engine/cache/sequence.h"

/* Marks the ends of the first and the last two messages, and a few places in between. */
void marks_foresee(sequence *prompt, const lathe_tokenizer *tokenizer);
