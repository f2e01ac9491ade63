#include "text/grammar/workspace.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/common.h"
#include "base/error.h"

enum { BLOCK_BYTES = 16 << 10, ALIGNMENT = 16 };

typedef struct arena_block {
    struct arena_block *older;
    size_t used, size;
    _Alignas(ALIGNMENT) char bytes[];
} arena_block;

void arena_free(arena *memory) {
    while (memory->newest) {
        arena_block *block = memory->newest;
        memory->newest = block->older;
        free(block);
    }
    memory->bytes = 0;
}

static void pass_gate(workspace *w) {
    workspace_gate *gate = w->gate;
    pthread_mutex_lock(&gate->lock);
    gate->waiting++;
    while (gate->inside == GATE_PLACES) pthread_cond_wait(&gate->opened, &gate->lock);
    gate->waiting--;
    gate->inside++;
    pthread_mutex_unlock(&gate->lock);
    w->is_inside_gate = true;
    if (atomic_load(&gate->held_bytes) <= gate->max_held_bytes) return;
    error_set(&w->failure, LATHE_ERROR_BUSY,
              "other requests hold too many large schemas: try again later");
    workspace_fail_again(w);
}

void workspace_finish(workspace *w) {
    arena_free(&w->scratch);
    if (!w->is_inside_gate) return;
    pthread_mutex_lock(&w->gate->lock);
    w->gate->inside--;
    if (w->gate->waiting) pthread_cond_signal(&w->gate->opened);
    pthread_mutex_unlock(&w->gate->lock);
}

bool workspace_try(workspace *w, int64_t allowance, void (*task)(void *), void *argument) {
    jmp_buf here, *const outer = w->handler;
    const int64_t outer_limit = w->work_limit;
    w->handler = &here;
    w->work_limit = min64(outer_limit, w->work + allowance);
    volatile bool succeeded = false;
    if (setjmp(here) == 0) {
        task(argument);
        succeeded = true;
    }
    w->handler = outer;
    w->work_limit = outer_limit;
    if (!succeeded && outer && w->failure.status != LATHE_ERROR_ARGUMENT) workspace_fail_again(w);
    return succeeded;
}

void workspace_fail_again(workspace *w) { longjmp(*w->handler, 1); }

void workspace_fail(workspace *w, const char *format, ...) {
    char message[sizeof w->failure.message]; /* an argument may be the last failure's message */
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    error_set(&w->failure, LATHE_ERROR_ARGUMENT, "%s", message);
    workspace_fail_again(w);
}

static void *allocate(workspace *w, arena *memory, size_t count, size_t size) {
    size_t bytes = (size_t)round_up((int64_t)(count * size), ALIGNMENT);
    /* What is refused is not charged, or one absurd size would use up the outer limits too. */
    if ((int64_t)bytes / 4 > w->work_limit - w->work)
        workspace_fail(w, "it is too large or too complex");
    w->work += (int64_t)bytes / 4;
    if (!w->is_inside_gate && w->work > GATE_SMALL_WORK) pass_gate(w);
    arena_block *block = memory->newest;
    if (!block || block->size - block->used < bytes) {
        bool is_large = bytes > BLOCK_BYTES / 4;
        size_t room = is_large ? bytes : BLOCK_BYTES;
        if (!w->is_inside_gate && w->scratch.bytes + w->kept.bytes + room > GATE_SMALL_BYTES)
            pass_gate(w);
        block = calloc(1, sizeof *block + room);
        if (!block) {
            (void)FAIL_MEMORY(&w->failure);
            workspace_fail_again(w);
        }
        block->size = room;
        memory->bytes += room;
        /* A large block goes second, so that the newest keeps serving small requests. */
        arena_block **place = is_large && memory->newest ? &memory->newest->older : &memory->newest;
        block->older = *place;
        *place = block;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

void *workspace_allocate(workspace *w, size_t count, size_t size) {
    return allocate(w, &w->scratch, count, size);
}

void *workspace_keep(workspace *w, const void *items, size_t count, size_t size) {
    void *copy = allocate(w, &w->kept, count, size);
    return count > 0 ? memcpy(copy, items, count * size) : copy;
}

char *workspace_print(workspace *w, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);
    char *text = workspace_allocate(w, size, 1);
    va_start(arguments, format);
    vsnprintf(text, size, format, arguments);
    va_end(arguments);
    return text;
}

void *workspace_grow(workspace *w, const void *items, uint32_t *capacity, size_t size) {
    uint32_t larger = *capacity ? 2 * *capacity : 4;
    void *grown = workspace_allocate(w, larger, size);
    if (items) memcpy(grown, items, *capacity * size);
    *capacity = larger;
    return grown;
}

static int compare_ids(const void *a, const void *b) {
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;
    return (x > y) - (x < y);
}

void id_list_sort(id_list *ids) {
    if (ids->count < 2) return;
    qsort(ids->items, ids->count, sizeof *ids->items, compare_ids);
    uint32_t kept = 1;
    for (uint32_t i = 1; i < ids->count; i++)
        if (ids->items[i] != ids->items[kept - 1]) ids->items[kept++] = ids->items[i];
    ids->count = kept;
}

static void add_slots(workspace *w, key_table *table) {
    uint32_t count = table->slot_count ? 4 * table->slot_count : 16;
    table->slots = workspace_allocate(w, count, sizeof *table->slots);
    table->slot_count = count;
    for (uint32_t i = 0; i < table->entries.count; i++) {
        uint32_t slot = table->entries.items[i].hash;
        while (table->slots[slot & (count - 1)]) slot++;
        table->slots[slot & (count - 1)] = i + 1;
    }
}

uint32_t key_table_add(workspace *w, key_table *table, const void *key, size_t length) {
    if (length == 0) key = "";
    workspace_spend(w, 4 + (int64_t)length / 16);
    if (2 * table->entries.count >= table->slot_count) add_slots(w, table);
    uint32_t hash = (uint32_t)XXH3_64bits(key, length), mask = table->slot_count - 1;
    uint32_t slot = hash & mask;
    for (; table->slots[slot]; slot = (slot + 1) & mask) {
        const table_entry *entry = &table->entries.items[table->slots[slot] - 1];
        if (entry->hash == hash && entry->length == length && memcmp(entry->key, key, length) == 0)
            return table->slots[slot] - 1;
        workspace_spend(w, 1);
    }
    void *copy = memcpy(workspace_allocate(w, length + 1, 1), key, length);
    LIST_ADD(w, table->entries, {copy, (uint32_t)length, hash, NULL});
    table->slots[slot] = table->entries.count;
    return table->entries.count - 1;
}
