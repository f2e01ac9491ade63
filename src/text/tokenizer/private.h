/* The inside of a tokenizer, shared by the files of this folder.
 *
 *     text -> raw added tokens -> normaliser -> normalised added tokens -> pre-tokenizer -> model
 *
 * Both file formats are read into this one pipeline. */
#pragma once

#include "text/chat/template.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/unigram.h"
#include "text/tokenizer/wordpiece.h"

enum { FRAME_MAX_TOKENS = 8 };

typedef struct token_frame {
    lathe_token tokens[FRAME_MAX_TOKENS];
    size_t count;
} token_frame;

/* The markers of fill-in-the-middle. `prefix` is NO_TOKEN if the model has none, and `middle` is
 * NO_TOKEN for Mistral's layout, which gives the suffix first. */
typedef struct infill_markers {
    lathe_token prefix, suffix, middle;
} infill_markers;

typedef enum tokenizer_kind {
    TOKENIZER_BPE,
    TOKENIZER_WORDPIECE,
    TOKENIZER_UNIGRAM
} tokenizer_kind;

struct lathe_tokenizer {
    vocabulary words;
    added_tokens raw_tokens;
    text_steps normalizer;
    added_tokens normalized_tokens;
    text_steps pre_tokenizer;
    tokenizer_kind kind;
    bpe_model model; /* its `unknown` serves every kind */
    unigram_model unigram;
    int64_t longest_word;      /* WordPiece's */
    token_frame before, after; /* BOS and EOS, where the model expects them */
    bool has_leading_space;    /* SentencePiece's, which decoding removes */
    bool ignores_modelfile;
    bool is_surveyed; /* it will never encode, so a GGUF's merges are left unread */
    infill_markers infill;
    char *turn_end; /* as tokenizer_turn_end gives it */
    chat_templates chat;
};

/* The values of GGUF's tokenizer.ggml.token_type. */
enum { GGUF_NORMAL = 1, GGUF_UNKNOWN, GGUF_CONTROL, GGUF_USER_DEFINED, GGUF_UNUSED, GGUF_BYTE };

/* ---- Loading: each fills in a zeroed tokenizer ---- */

lathe_status tokenizer_read_gguf(lathe_tokenizer *tokenizer, const model_file *source,
                                 lathe_error *error);
lathe_status tokenizer_read_folder(lathe_tokenizer *tokenizer, const model_file *source,
                                   lathe_error *error);
/* The pipeline that tokenizer.json describes. */
lathe_status tokenizer_read_json(lathe_tokenizer *tokenizer, json_object *file, lathe_error *error);

/* A folder's JSON files. Any may be NULL. */
typedef struct tokenizer_files {
    json_object *tokenizer, *config, *special_tokens, *added_tokens, *generation, *template;
} tokenizer_files;

/* Puts the tokens that the other files add into files->tokenizer, before that is read. Tells
 * `chat` of those with names of the model's own. */
lathe_status tokenizer_merge_additions(const tokenizer_files *files, chat_templates *chat,
                                       lathe_error *error);
/* Makes files->tokenizer from the folder's vocab.txt, if it has one. */
lathe_status tokenizer_describe_vocab_txt(const model_file *source, tokenizer_files *files,
                                          lathe_error *error);
/* Puts "do_lower_case" and its kin into files->tokenizer, before that is read. */
lathe_status tokenizer_merge_bert_settings(const tokenizer_files *files, lathe_error *error);
/* "bos_token" or one of its kin, from the file whose word counts; or NULL. */
json_object *tokenizer_named_setting(const tokenizer_files *files, named_token_kind name);
/* A token is given as a string, or as an object with flags. NULL for anything else. */
const char *tokenizer_setting_text(json_object *token);

/* Whether a spelling has the form of a turn marker, such as <|im_end|>. Files often fail to mark
 * these as special, which would let a message forge them. */
bool tokenizer_looks_like_control(const char *spelling, size_t length);
/* Ignores an id that is out of range. */
void tokenizer_mark_stop(lathe_tokenizer *tokenizer, int64_t token);
/* Makes a stop of whatever the chat template ends the model's turn with, if none of it is one.
 * Call once all else is loaded. */
lathe_status tokenizer_learn_turn_end(lathe_tokenizer *tokenizer, lathe_error *error);
/* Call once the normaliser is complete. */
lathe_status tokenizer_add_normalized(lathe_tokenizer *tokenizer, added_token entry,
                                      const char *text, size_t length, lathe_error *error);

/* ---- Writing ---- */

/* Whether a token ends a reply by its spelling alone. */
bool tokenizer_is_usual_stop(const char *spelling);
lathe_token tokenizer_named_token(const lathe_tokenizer *tokenizer, named_token_kind name);

/* ---- Encoding ---- */

/* Beside LATHE_TOKENIZE_CONTROL: the text continues another, so nothing is put in front of it. */
enum { TOKENIZE_CONTINUATION = 1 << 8 };

/* Checks that the text is UTF-8, then appends its ids to `tokens`. Adds no BOS or EOS. */
lathe_status tokenizer_encode(const lathe_tokenizer *tokenizer, text_piece text, unsigned flags,
                              buffer *tokens, lathe_error *error);
/* Puts BOS in front of `tokens`, unless it is there. */
void tokenizer_ensure_start(const lathe_tokenizer *tokenizer, buffer *tokens);
/* Ends a public call: hands `tokens` to the caller if `status` is LATHE_OK, or else frees them. */
lathe_status tokenizer_hand_over(lathe_status status, buffer *tokens, lathe_token **out,
                                 size_t *count, lathe_error *error);

/* Appends the two texts between the vocabulary's fill-in-the-middle markers. */
lathe_status tokenizer_encode_infill(const lathe_tokenizer *tokenizer, const char *prefix,
                                     const char *suffix, buffer *tokens, lathe_error *error);

/* GGUF has no keys for a model's own named tokens. Each spelling goes under this and its name. */
#define GGUF_OWN_TOKEN_PREFIX "lathe.named_token."
/* Nor for these ways of `tokenizers`, each of which is a flag. */
#define GGUF_KEEPS_END_SPACES "lathe.tokenizer.keeps_end_spaces"
#define GGUF_JOINS_CHINESE "lathe.tokenizer.joins_chinese"
