#include "engine/cache/disk/pieces.h"

void named_tokens_chain(named_tokens *prefix) {
    for (int64_t i = 0; i < prefix->count / KV_BLOCK_TOKENS; i++)
        prefix->parents[i + 1] =
            prefix_name_extend(prefix->parents[i], prefix->tokens + i * KV_BLOCK_TOKENS,
                               KV_BLOCK_TOKENS, prefix->is_long);
}

static int32_t block_index(piece p) { return (p.end - 1) / KV_BLOCK_TOKENS; }

prefix_key piece_key(const named_tokens *prefix, piece p) {
    int32_t start = block_index(p) * KV_BLOCK_TOKENS;
    return (prefix_key){prefix->parents[block_index(p)], prefix->tokens + start, p.end - start,
                        prefix->is_long};
}

prefix_name piece_name(prefix_name fingerprint, const named_tokens *prefix, piece p) {
    prefix_key key = piece_key(prefix, p);
    const prefix_name parts[] = {prefix_name_extend(key.parent, key.tokens, key.count, key.is_long),
                                 {{(uint8_t)p.kind}}};
    return prefix_name_add(fingerprint, parts, sizeof parts);
}

int32_t checkpoint_piece_limit(const cache_sizes *sizes, int32_t token_count) {
    return paged_cache_window_claim(sizes->window, token_count) + 2;
}

/* Those likeliest to be missing come first, so that saving and searching stop early. */
int32_t checkpoint_pieces(const cache_sizes *sizes, int32_t position, piece *pieces) {
    int32_t count = 0;
    if (sizes->counts[CACHE_STATE]) pieces[count++] = (piece){CACHE_STATE, position};
    int32_t start = window_first_block(sizes->window, position) * KV_BLOCK_TOKENS;
    for (; sizes->window && start < position; start += KV_BLOCK_TOKENS)
        pieces[count++] = (piece){CACHE_WINDOW, min64(start + KV_BLOCK_TOKENS, position)};
    if (position % KV_BLOCK_TOKENS) pieces[count++] = (piece){CACHE_FULL, position};
    return count;
}

static block_cache *cache_of(const piece_port *port, cache_kind kind) {
    paged_cache *all = port->cache;
    return kind == CACHE_FULL ? &all->full : kind == CACHE_WINDOW ? &all->windows : &all->states;
}

static int32_t find(const block_cache *from, prefix_key key) {
    prefix_match match = from->kind == CACHE_STATE
                             ? prefix_cache_find_whole(&from->prefixes, key)
                             : prefix_cache_find(&from->prefixes, key, NO_BLOCK);
    return match.length == key.count ? match.block : NO_BLOCK;
}

bool piece_export(const piece_port *port, const named_tokens *prefix, piece p, void *bytes) {
    int32_t block = find(cache_of(port, p.kind), piece_key(prefix, p));
    return block != NO_BLOCK &&
           port->backend->export_block(port->runner, p.kind, block, bytes, NULL) == LATHE_OK;
}

static bool import_into_own(const piece_port *port, int32_t *block, prefix_key key,
                            const void *bytes) {
    block_cache *full = &port->cache->full;
    if (full->prefixes.entries[*block].count >= key.count) return true; /* as any shared one is */
    block_cache_spoil(full, *block);
    if (port->backend->import_block(port->runner, CACHE_FULL, *block, bytes, NULL) != LATHE_OK)
        return false;
    *block = block_cache_publish(full, *block, key);
    return true;
}

static bool import_as_kept(const piece_port *port, block_cache *into, prefix_key key,
                           const void *bytes) {
    int32_t block = find(into, key);
    if (block != NO_BLOCK) {
        block_pool_share(&into->pool, block);
    } else {
        if (block_pool_available(&into->pool) == 0) return false;
        block = block_cache_take(into);
        if (port->backend->import_block(port->runner, into->kind, block, bytes, NULL) != LATHE_OK) {
            block_cache_discard(into, block);
            return false;
        }
        prefix_cache_store(&into->prefixes, block, key);
    }
    into->prefixes.entries[block].in_checkpoint = true;
    block_cache_keep(into, block);
    return true;
}

bool piece_import(const piece_port *port, sequence *s, const named_tokens *prefix, piece p,
                  const void *bytes) {
    paged_cache_rewind(port->cache, s);
    prefix_key key = piece_key(prefix, p);
    return p.kind == CACHE_FULL ? import_into_own(port, &s->blocks[block_index(p)], key, bytes)
                                : import_as_kept(port, cache_of(port, p.kind), key, bytes);
}
