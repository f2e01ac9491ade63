/* A reply as an ordered list of parts: reasoning, text and tool calls. Each part knows how much
 * of it a dialect has been shown, so that one writer serves streamed and whole replies. */
#pragma once

#include "base/buffer.h"

enum { RANDOM_ID_SIZE = 25 };

typedef enum part_kind { PART_TEXT, PART_REASONING, PART_CALL } part_kind;

typedef struct part {
    part_kind kind;
    char id[RANDOM_ID_SIZE];
    buffer text;  /* all of it so far; for a call, its arguments */
    size_t shown; /* bytes of that */
    bool is_new;  /* not shown yet, even as an empty one */
    bool has_ended;
    /* Of a call. One that ends without being whole was cut short. */
    char *name;
    int call_index;
    bool is_whole_call;
} part;

/* Starts as {0}. Only the last part can be unended. A failure sets `failed`, as in a buffer. */
typedef struct part_list {
    part *items; /* [count] */
    size_t count;
    size_t first_open; /* the dialect has been shown the end of those before it */
    bool has_news, failed;
} part_list;

/* Adds to the last part if that is of this kind and open, or else starts one. */
void parts_append(part_list *parts, part_kind kind, const char *text, size_t length);
void parts_start_call(part_list *parts, const char *name, int call_index);
void parts_complete_call(part_list *parts);
/* Ends the last part. */
void parts_end(part_list *parts);
void parts_mark_shown(part_list *parts);
void parts_free(part_list *parts);

static inline int part_news_length(const part *p) { return (int)(p->text.length - p->shown); }
static inline const char *part_news(const part *p) {
    return p->text.data ? p->text.data + p->shown : "";
}
static inline bool part_has_news(const part *p) { return p->is_new || part_news_length(p); }

bool parts_have_news(const part_list *parts, part_kind kind);
/* The news of every part of one kind, as one JSON string. */
void parts_write_news(buffer *out, const part_list *parts, part_kind kind);

/* In hexadecimal. False if the system has no random numbers. */
bool random_id(char id[RANDOM_ID_SIZE]);
