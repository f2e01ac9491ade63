#include "text/reply/prose.h"

#include <string.h>

enum { FENCE_LENGTH = 3 };

static void end_run(prose *p) {
    bool is_fence = p->run >= FENCE_LENGTH && p->run_starts_line;
    if (!p->code && (p->run_mark == '`' || is_fence)) {
        p->code = p->run;
        p->code_mark = p->run_mark;
    } else if (p->run_mark == p->code_mark &&
               (p->in_block ? is_fence && p->run >= p->code : p->run == p->code)) {
        p->code = 0;
        p->in_block = false;
    }
    p->run = 0;
}

static void follow_byte(prose *p, char byte) {
    if (p->run && byte != p->run_mark) end_run(p);
    if ((byte == '`' || byte == '~') && p->run++ == 0) {
        p->run_mark = byte;
        p->run_starts_line = !p->line_has_text;
    }
    p->line_has_text = byte != '\n' && (p->line_has_text || !markup_is_space(byte));
    p->last_bytes = p->last_bytes << 8 | (uint8_t)byte;
    p->in_block |= byte == '\n' && p->code >= FENCE_LENGTH;
}

void prose_follow(prose *p, span text) {
    for (size_t i = 0; i < text.length; i++) {
        follow_byte(p, text.data[i]);
        if (text.data[i] == '\n' && !p->in_block) p->code = 0; /* it was a stray backtick */
    }
}

size_t prose_follow_code(prose *p, span text) {
    for (size_t i = 0; i < text.length; i++) {
        if (p->run && text.data[i] != p->run_mark) end_run(p);
        if (!p->code) return i;
        follow_byte(p, text.data[i]);
    }
    return text.length;
}

prose_place prose_place_of(prose p) {
    enum { IDEOGRAPHIC_STOP = 0xE38082, FULLWIDTH_COLON = 0xEFBC9A }; /* in UTF-8 */
    if (p.run) end_run(&p);
    if (p.code) return IN_CODE;
    uint32_t wide = p.last_bytes & 0xFFFFFF;
    char last = (char)p.last_bytes;
    bool ends_sentence =
        (last && strchr(".!?:", last)) || wide == IDEOGRAPHIC_STOP || wide == FULLWIDTH_COLON;
    return !p.line_has_text || ends_sentence ? BETWEEN_SENTENCES : IN_SENTENCE;
}
