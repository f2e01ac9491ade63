/* Text to ids. */
#include <string.h>

#include "base/error.h"
#include "text/tokenizer/characters.h"
#include "text/tokenizer/private.h"
#include "text/utf8.h"

/* All that one call changes, so that any number may run at once. */
typedef struct encoder {
    const lathe_tokenizer *tokenizer;
    unsigned flags;
    buffer *tokens;
    lathe_error *error;
    pattern_scratch *patterns;
    size_t growth_left;
    bpe_scratch merging;
    buffer paths;                                                         /* Unigram's */
    text_store normalized[TEXT_MAX_STEPS], pre_tokenized[TEXT_MAX_STEPS]; /* one for each step */
} encoder;

static lathe_status encoder_start(encoder *state, size_t length) {
    state->growth_left = text_allowed_growth(length);
    state->patterns = pattern_scratch_new();
    return state->patterns ? LATHE_OK : FAIL_MEMORY(state->error);
}

static void encoder_free(encoder *state) {
    pattern_scratch_free(state->patterns);
    bpe_scratch_free(&state->merging);
    buffer_free(&state->paths);
    for (int i = 0; i < TEXT_MAX_STEPS; i++) {
        text_store_free(&state->normalized[i]);
        text_store_free(&state->pre_tokenized[i]);
    }
}

static lathe_status rewrite(encoder *state, const text_step *step, text_piece *piece,
                            text_store *store) {
    if (step->kind == TEXT_STEP_PREPEND && (state->flags & TOKENIZE_CONTINUATION)) return LATHE_OK;
    return text_step_rewrite(step, piece, store, state->patterns, &state->growth_left,
                             state->error);
}

static lathe_status normalize(encoder *state, text_piece *piece) {
    const text_steps *list = &state->tokenizer->normalizer;
    for (int i = 0; i < list->count; i++)
        TRY(rewrite(state, &list->steps[i], piece, &state->normalized[i]));
    return LATHE_OK;
}

/* ---- Pre-tokenizing ---- */

static lathe_status pre_tokenize(encoder *state, int first_step, text_piece piece);

/* A split sees its text as stretches, matched or not, and joins neighbours as its behaviour says.
 */
typedef struct splitter {
    int step;
    text_piece piece;
    size_t start, end; /* of the stretches joined so far */
    bool last_matched;
} splitter;

static bool joins(split_behavior behavior, bool last_matched, bool matched) {
    switch (behavior) {
    case SPLIT_MERGED_WITH_PREVIOUS: return matched && !last_matched;
    case SPLIT_MERGED_WITH_NEXT: return last_matched && !matched;
    case SPLIT_CONTIGUOUS: return matched == last_matched;
    default: return false;
    }
}

static lathe_status pass_on(encoder *state, splitter *split) {
    text_piece joined = text_slice(split->piece, split->start, split->end);
    split->start = split->end;
    return joined.length > 0 ? pre_tokenize(state, split->step + 1, joined) : LATHE_OK;
}

static lathe_status take_stretch(encoder *state, splitter *split, size_t end, bool found) {
    const text_step *step = &state->tokenizer->pre_tokenizer.steps[split->step];
    bool matched = found != step->invert;
    if (!joins(step->behavior, split->last_matched, matched)) TRY(pass_on(state, split));
    split->end = end;
    split->last_matched = matched;
    if (matched && step->behavior == SPLIT_REMOVED) split->start = end;
    return LATHE_OK;
}

static lathe_status split_piece(encoder *state, int step, text_piece piece) {
    splitter split = {.step = step, .piece = piece};
    pattern_search search = {.compiled = state->tokenizer->pre_tokenizer.steps[step].matcher,
                             .scratch = state->patterns,
                             .text = piece.text,
                             .length = piece.length};
    while (split.end < piece.length) {
        TRY(pattern_next(&search, state->error));
        if (search.start > split.end) TRY(take_stretch(state, &split, search.start, false));
        if (search.found) TRY(take_stretch(state, &split, search.end, true));
    }
    return pass_on(state, &split);
}

static lathe_status split_words(encoder *state, int step, text_piece piece) {
    splitter split = {.step = step, .piece = piece};
    while (split.end < piece.length) {
        unsigned traits = character_traits(utf8_character(piece.text + split.end));
        if (traits & (CHARACTER_SPACE | CHARACTER_PUNCTUATION)) TRY(pass_on(state, &split));
        split.end += utf8_length(piece.text[split.end]);
        if (traits & CHARACTER_SPACE) split.start = split.end;
        if (traits & CHARACTER_PUNCTUATION) TRY(pass_on(state, &split));
    }
    return pass_on(state, &split);
}

static lathe_status encode_word(encoder *state, text_piece word) {
    const lathe_tokenizer *t = state->tokenizer;
    if (t->kind == TOKENIZER_BPE)
        return bpe_encode(&t->model, word.text, word.length, &state->merging, state->tokens,
                          state->error);
    if (t->kind == TOKENIZER_UNIGRAM)
        return unigram_encode(&t->unigram, t->model.unknown, word.text, word.length, &state->paths,
                              state->tokens, state->error);
    wordpiece_encode(&t->words, t->longest_word, t->model.unknown, word.text, word.length,
                     state->tokens);
    return LATHE_OK;
}

/* Takes a piece through the remaining steps and the model. Each split step recurses once. */
static lathe_status pre_tokenize(encoder *state, int first_step, text_piece piece) {
    const text_steps *list = &state->tokenizer->pre_tokenizer;
    for (int i = first_step; i < list->count; i++) {
        if (list->steps[i].kind == TEXT_STEP_SPLIT) return split_piece(state, i, piece);
        if (list->steps[i].kind == TEXT_STEP_SPLIT_WORDS) return split_words(state, i, piece);
        TRY(rewrite(state, &list->steps[i], &piece, &state->pre_tokenized[i]));
    }
    return encode_word(state, piece);
}

/* ---- Added tokens ---- */

typedef lathe_status piece_encoder(encoder *state, text_piece piece);

static lathe_status encode_around(encoder *state, const added_tokens *set, text_piece piece,
                                  piece_encoder *encode_between) {
    bool match_control = state->flags & LATHE_TOKENIZE_CONTROL;
    for (size_t done = 0; done < piece.length;) {
        added_match match = added_tokens_find(set, piece, done, match_control);
        if (match.start > done) TRY(encode_between(state, text_slice(piece, done, match.start)));
        if (match.token != NO_TOKEN) buffer_append(state->tokens, &match.token, sizeof match.token);
        done = match.end;
    }
    return LATHE_OK;
}

static lathe_status encode_words(encoder *state, text_piece piece) {
    piece.from_user = NULL; /* origin has done its work: it never splits a word */
    return pre_tokenize(state, 0, piece);
}

static lathe_status encode_normalized(encoder *state, text_piece piece) {
    TRY(normalize(state, &piece));
    return encode_around(state, &state->tokenizer->normalized_tokens, piece, encode_words);
}

lathe_status tokenizer_add_normalized(lathe_tokenizer *tokenizer, added_token entry,
                                      const char *text, size_t length, lathe_error *error) {
    if (utf8_valid_length(text, length) < length)
        return FAIL(error, LATHE_ERROR_FORMAT, "token %d is not valid UTF-8", entry.token);
    encoder state = {.tokenizer = tokenizer, .error = error};
    text_piece piece = {.text = text, .length = length};
    lathe_status status = encoder_start(&state, length);
    if (status == LATHE_OK) status = normalize(&state, &piece);
    if (status == LATHE_OK)
        status =
            added_tokens_add(&tokenizer->normalized_tokens, entry, piece.text, piece.length, error);
    encoder_free(&state);
    return status;
}

/* ---- Whole texts ---- */

lathe_status tokenizer_encode(const lathe_tokenizer *tokenizer, text_piece text, unsigned flags,
                              buffer *tokens, lathe_error *error) {
    if (text.length > TEXT_MAX_BYTES)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "the text is longer than 1 GiB; split it");
    size_t valid = utf8_valid_length(text.text, text.length);
    if (valid < text.length)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "the text is not valid UTF-8 (byte 0x%02X at offset %zu); convert it to UTF-8",
                    (uint8_t)text.text[valid], valid);
    encoder state = {.tokenizer = tokenizer, .flags = flags, .tokens = tokens, .error = error};
    text.is_first = true;
    lathe_status status = encoder_start(&state, text.length);
    if (status == LATHE_OK)
        status = encode_around(&state, &tokenizer->raw_tokens, text, encode_normalized);
    encoder_free(&state);
    return status;
}

void tokenizer_ensure_start(const lathe_tokenizer *tokenizer, buffer *tokens) {
    const token_frame *frame = &tokenizer->before;
    size_t size = frame->count * sizeof(lathe_token), length = tokens->length;
    if (size == 0 || (length >= size && memcmp(tokens->data, frame->tokens, size) == 0)) return;
    if (!buffer_extend(tokens, size)) return;
    memmove(tokens->data + size, tokens->data, length);
    memcpy(tokens->data, frame->tokens, size);
}

static void ensure_end(const lathe_tokenizer *tokenizer, buffer *tokens) {
    const token_frame *frame = &tokenizer->after;
    size_t size = frame->count * sizeof(lathe_token), length = tokens->length;
    size_t start_size = tokenizer->before.count * sizeof(lathe_token); /* BOS may equal EOS */
    if (size > 0 && (length < size || length - size < start_size ||
                     memcmp(tokens->data + length - size, frame->tokens, size) != 0))
        buffer_append(tokens, frame->tokens, size);
}

lathe_status tokenizer_hand_over(lathe_status status, buffer *tokens, lathe_token **out,
                                 size_t *count, lathe_error *error) {
    if (status == LATHE_OK && !buffer_extend(tokens, 0)) status = FAIL_MEMORY(error);
    if (status != LATHE_OK) buffer_free(tokens);
    *out = (lathe_token *)tokens->data;
    *count = tokens->length / sizeof(lathe_token);
    return status;
}

lathe_status lathe_tokenize(const lathe_tokenizer *tokenizer, const char *text, size_t length,
                            unsigned flags, lathe_token **tokens, size_t *count,
                            lathe_error *error) {
    if (!tokenizer || (!text && length > 0) || !tokens || !count)
        return FAIL(error, LATHE_ERROR_ARGUMENT, "lathe_tokenize was given a NULL argument");
    buffer ids = {0};
    lathe_status status = tokenizer_encode(tokenizer, (text_piece){.text = text, .length = length},
                                           flags & LATHE_TOKENIZE_CONTROL, &ids, error);
    if (flags & (LATHE_TOKENIZE_FRAME | LATHE_TOKENIZE_START))
        tokenizer_ensure_start(tokenizer, &ids);
    if (flags & LATHE_TOKENIZE_FRAME) ensure_end(tokenizer, &ids);
    return tokenizer_hand_over(status, &ids, tokens, count, error);
}

/* ---- Fill in the middle ---- */

static lathe_status encode_marked(const lathe_tokenizer *tokenizer, lathe_token marker,
                                  const char *text, unsigned flags, buffer *tokens,
                                  lathe_error *error) {
    buffer_append(tokens, &marker, sizeof marker);
    text_piece piece = {.text = text, .length = text ? strlen(text) : 0};
    return tokenizer_encode(tokenizer, piece, flags, tokens, error);
}

lathe_status tokenizer_encode_infill(const lathe_tokenizer *tokenizer, const char *prefix,
                                     const char *suffix, buffer *tokens, lathe_error *error) {
    infill_markers markers = tokenizer->infill;
    if (markers.prefix == NO_TOKEN)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "this model has no fill-in-the-middle tokens; leave out the suffix, or use a "
                    "code model such as Qwen2.5-Coder");
    tokenizer_ensure_start(tokenizer, tokens);
    if (markers.middle == NO_TOKEN) {
        TRY(encode_marked(tokenizer, markers.suffix, suffix, TOKENIZE_CONTINUATION, tokens, error));
        return encode_marked(tokenizer, markers.prefix, prefix, 0, tokens, error);
    }
    TRY(encode_marked(tokenizer, markers.prefix, prefix, 0, tokens, error));
    TRY(encode_marked(tokenizer, markers.suffix, suffix, TOKENIZE_CONTINUATION, tokens, error));
    buffer_append(tokens, &markers.middle, sizeof markers.middle);
    return LATHE_OK;
}
