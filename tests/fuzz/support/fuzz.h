/* What the fuzz targets share. A target is a file fuzz_NAME.c that defines the entry point below;
 * make_seeds.py writes its first inputs and its dictionary. */
#pragma once

#include <stdio.h>
#include <stdlib.h>

#include "base/buffer.h"
#include "lathe.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#define REQUIRE(condition) ((condition) ? (void)0 : fuzz_fail(__FILE__, __LINE__, #condition))
_Noreturn void fuzz_fail(const char *file, int line, const char *condition);

/* Whether the call succeeded. A failure must have left its status and one line of UTF-8. */
bool fuzz_succeeded(lathe_status status, const lathe_error *error);
bool fuzz_is_utf8(const char *text, size_t length);
bool fuzz_is_json(const char *text, size_t length);

/* ---- Taking an input apart ---- */

typedef struct fuzz_input {
    const uint8_t *data;
    size_t size;
} fuzz_input;

/* 0 once there are no more. */
uint8_t fuzz_take_byte(fuzz_input *input);
/* A copy of all before the next form feed, in an allocation with no room after its zero byte. */
char *fuzz_take_text(fuzz_input *input);

/* ---- Templates (templates.c) ---- */

struct jinja_template;
/* Renders a template of either language, if `variables` is JSON, and checks the text. */
void fuzz_render(const struct jinja_template *compiled, const char *variables);

/* ---- Model files (files.c) ---- */

/* Empties this process's own temporary folder, and returns its path. */
const char *fuzz_folder(void);
/* Writes a file there, with `zeros` zero bytes after the data. The path lasts until the next call.
 * Seeds leave their weights out, so that every mutation lands in a header. */
const char *fuzz_write(const char *name, const void *data, size_t size, size_t zeros);
/* Writes a folder from one input: each file is a form feed, its name, a newline and its text. The
 * text of a .safetensors file is its header, then optionally a newline and bytes that are repeated
 * to make its data, each XORed with '0'. */
const char *fuzz_unpack(fuzz_input input);

/* ---- Using what was read (models.c) ---- */

/* Reads the path's tokenizer, and takes `text` to ids and back, alone and in a chat. */
void fuzz_try_tokenizer(const char *path, const char *text);
/* Inspects the model, loads it on the CPU and runs a few tokens. */
void fuzz_try_model(const char *path);

/* byte_model.h's model, with a template for calls and reasoning, and a token for each piece of the
 * reply formats' markup. Removed at exit. */
const char *fuzz_chat_model(void);
enum { FUZZ_MASK_WORDS = 9 };
/* The first token that the mask allows, from `wanted` round. There must be one. */
lathe_token fuzz_allowed_token(const uint32_t mask[FUZZ_MASK_WORDS], lathe_token wanted);
