#include "models/row_orders.h"

#include <string.h>

/* In each run of `down * across` items, each of `size` rows, the items are written along the rows
 * of a table and read down its columns. The first `kept` rows stay. */
typedef struct shuffle {
    int64_t kept, down, across, size;
} shuffle;

/* Of `count` rows, in which each `period` are shuffled alike. */
static bool fill(shuffle s, int64_t period, int64_t count, int32_t *order) {
    if (s.down <= 1 || s.across <= 1) return false;
    for (int64_t place = 0; place < count; place++) {
        int64_t at = place % period;
        int64_t item = at < s.kept ? 0 : (at - s.kept) / s.size % (s.down * s.across);
        int64_t from = item % s.down * s.across + item / s.down;
        order[place] = (int32_t)(place + (from - item) * s.size);
    }
    return true;
}

const op *layer_op(const plan *p, int32_t layer, op_kind kind) {
    for (const op *o = p->ops; o < p->ops + p->op_count; o++)
        if (o->layer == layer && o->kind == kind) return o;
    return NULL;
}

bool noted_is_part(const noted_tensor *noted, const char *part) {
    const char *found = strstr(noted->name.gguf, part);
    return found && found[-1] == '.' && (found[strlen(part)] == '.' || !found[strlen(part)]);
}

/* Llama's GGUF has the two columns of each rotary pair side by side. */
static shuffle shuffle_pairs(const respelling *to, const noted_tensor *noted) {
    const op *o = layer_op(to->plan, noted->layer, OP_ROTARY);
    /* Even a layer that does not rotate. */
    for (int32_t layer = 0; !o && layer < to->traits->layers; layer++)
        o = layer_op(to->plan, layer, OP_ROTARY);
    bool has_order = to->notes->rotary_defaults.adjacent_pairs;
    bool was_adjacent = o ? o->rotary.adjacent_pairs : to->notes->is_gguf && has_order;
    bool is_adjacent = to->is_gguf && has_order;
    if (was_adjacent == is_adjacent) return (shuffle){0};
    int64_t pairs = (o ? o->rotary.head_size : to->traits->head_size) / 2;
    return is_adjacent ? (shuffle){0, 2, pairs, 1} : (shuffle){0, pairs, 2, 1};
}

/* GGUF has a recurrent layer's value heads in an order that cycles through the key heads. */
static shuffle shuffle_value_heads(const respelling *to, const noted_tensor *noted) {
    const op *o = layer_op(to->plan, noted->layer, OP_DELTA_RULE);
    bool is_tiled = to->is_gguf && !to->notes->groups_value_heads;
    if (!o || o->delta_rule.tiled_heads == is_tiled) return (shuffle){0};
    const delta_rule_op *rule = &o->delta_rule;
    int64_t sharers = rule->value_heads / rule->key_heads;
    shuffle s = rule->tiled_heads ? (shuffle){0, sharers, rule->key_heads, rule->value_size}
                                  : (shuffle){0, rule->key_heads, sharers, rule->value_size};
    if (noted_is_part(noted, "attn_qkv") || noted_is_part(noted, "ssm_conv1d"))
        s.kept = 2 * (int64_t)rule->key_heads * rule->key_size;
    else if (noted_is_part(noted, "ssm_a") || noted_is_part(noted, "ssm_dt") ||
             noted_is_part(noted, "ssm_alpha") || noted_is_part(noted, "ssm_beta"))
        s.size = 1;
    else if (!noted_is_part(noted, "attn_gate") && !noted_is_part(noted, "ssm_out"))
        return (shuffle){0};
    return s;
}

/* In latent attention, only the end of each query head and of the cached row turns. GGUF has those
 * pairs side by side, and so do nearly all folders. */
static bool fill_latent(const respelling *to, const noted_tensor *noted, const latent_op *latent,
                        int64_t count, int32_t *order) {
    bool is_query = noted_is_part(noted, "attn_q") || noted_is_part(noted, "attn_q_b");
    if (!to->is_gguf || layer_op(to->plan, noted->layer, OP_ROTARY)->rotary.adjacent_pairs ||
        !(is_query || noted_is_part(noted, "attn_kv_a_mqa")))
        return false;
    int64_t period = is_query ? count / latent->heads : count;
    return fill((shuffle){period - latent->rotary_size, 2, latent->rotary_size / 2, 1}, period,
                count, order);
}

bool row_order_fill(const respelling *to, const noted_tensor *noted, int64_t count,
                    int32_t *order) {
    const op *latent = layer_op(to->plan, noted->layer, OP_LATENT_ATTENTION);
    if (latent) return fill_latent(to, noted, &latent->latent, count, order);
    bool is_turned = noted_is_part(noted, "attn_q") || noted_is_part(noted, "attn_k");
    return fill(is_turned ? shuffle_pairs(to, noted) : shuffle_value_heads(to, noted), count, count,
                order);
}
