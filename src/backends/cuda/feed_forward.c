#include "backends/cuda/feed_forward.h"

/* Returns the operand that has a row for each slot of the experts' tiles. */
static cuda_operand group_by_expert(cuda_device *device, cuda_grouping *grouping,
                                    cuda_operand input) {
    int32_t visits = input.rows * grouping->router.chosen, experts = grouping->router.expert_count;
    cuda_operand *gathered = &grouping->gathered;
    grouping->input = input;
    gathered->gains = input.gains;
    gathered->epsilon = input.epsilon;
    gathered->tile = cuda_expert_tile_for(device, visits, experts);
    gathered->rows = cuda_most_expert_tiles(visits, experts, gathered->tile) * gathered->tile;
    gathered->parts = 1;
    cuda_group_by_expert(device, grouping);
    return *gathered;
}

static void activate(cuda_device *device, feed_forward *f, bool is_routed) {
    cuda_operand *output = &f->widen.output;
    output->parts = 1;
    f->inner.output = *output;
    f->inner.sharers = is_routed && !output->tile ? f->widen.router.chosen : 1;
    f->inner.slot_visits = is_routed && output->tile ? f->grouping.groups.slot_visits : NULL;
    cuda_activate(device, &f->inner);
}

void feed_forward_queue(conveyor *weights, feed_forward *f, cuda_operand input,
                        const cuda_split_space *split) {
    bool is_routed = f->widen.role != ROLE_DENSE;
    f->gate.tokens = f->widen.tokens = f->narrow.tokens = input.rows;
    f->choosing.tokens = input.rows;
    if (f->choosing.out) cuda_choose_experts(weights->device, &f->choosing);
    if (is_routed && input.tile) input = group_by_expert(weights->device, &f->grouping, input);
    f->gate.input = f->widen.input = input;
    f->widen.output.rows = input.rows * (is_routed && !input.tile ? f->widen.router.chosen : 1);
    f->widen.output.tile = input.tile;
    if (f->gate.part_count) conveyor_multiply(weights, &f->gate, split);
    if (f->widen.part_count)
        conveyor_multiply(weights, &f->widen, split);
    else
        activate(weights->device, f, is_routed);
    f->narrow.input = f->widen.output;
    conveyor_multiply(weights, &f->narrow, split);
}
