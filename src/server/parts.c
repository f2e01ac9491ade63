#include "server/parts.h"

#include <openssl/rand.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/json_writer.h"

bool random_id(char id[RANDOM_ID_SIZE]) {
    unsigned char bytes[RANDOM_ID_SIZE / 2];
    if (RAND_bytes(bytes, sizeof bytes) != 1) return false;
    for (size_t i = 0; i < sizeof bytes; i++) snprintf(id + 2 * i, 3, "%02x", bytes[i]);
    return true;
}

static part *open_part(const part_list *parts) {
    part *last = parts->count ? &parts->items[parts->count - 1] : NULL;
    return last && !last->has_ended ? last : NULL;
}

void parts_end(part_list *parts) {
    part *last = open_part(parts);
    if (last) last->has_ended = parts->has_news = true;
}

static part *start_part(part_list *parts, part_kind kind) {
    parts_end(parts);
    part fresh = {.kind = kind, .is_new = true};
    part *items =
        random_id(fresh.id) ? realloc(parts->items, (parts->count + 1) * sizeof *items) : NULL;
    parts->failed |= !items;
    if (!items) return NULL;
    parts->items = items;
    parts->has_news = true;
    items[parts->count] = fresh;
    return &items[parts->count++];
}

void parts_append(part_list *parts, part_kind kind, const char *text, size_t length) {
    if (!length) return;
    part *p = open_part(parts);
    if (!p || p->kind != kind) p = start_part(parts, kind);
    if (!p) return;
    buffer_append(&p->text, text, length);
    parts->failed |= p->text.failed;
    parts->has_news = true;
}

void parts_start_call(part_list *parts, const char *name, int call_index) {
    part *call = start_part(parts, PART_CALL);
    if (!call) return;
    call->call_index = call_index;
    call->name = strdup(name);
    parts->failed |= !call->name;
}

void parts_complete_call(part_list *parts) {
    part *call = open_part(parts);
    if (call) call->is_whole_call = true;
    parts_end(parts);
}

void parts_mark_shown(part_list *parts) {
    for (size_t i = parts->first_open; i < parts->count; i++) {
        part *p = &parts->items[i];
        p->shown = p->text.length;
        p->is_new = false;
        if (p->has_ended) parts->first_open = i + 1;
    }
    parts->has_news = false;
}

void parts_free(part_list *parts) {
    for (size_t i = 0; i < parts->count; i++) {
        buffer_free(&parts->items[i].text);
        free(parts->items[i].name);
    }
    free(parts->items);
}

bool parts_have_news(const part_list *parts, part_kind kind) {
    for (size_t i = parts->first_open; i < parts->count; i++)
        if (parts->items[i].kind == kind && part_has_news(&parts->items[i])) return true;
    return false;
}

void parts_write_news(buffer *out, const part_list *parts, part_kind kind) {
    buffer news = {0};
    for (size_t i = parts->first_open; i < parts->count; i++) {
        const part *p = &parts->items[i];
        if (p->kind == kind) buffer_append(&news, part_news(p), (size_t)part_news_length(p));
    }
    json_write(out, "%.*s", (int)news.length, news.data);
    out->failed |= news.failed;
    buffer_free(&news);
}
