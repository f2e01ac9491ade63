/* Instructions that the kernels write in PTX. */
#include <instructions.h>

#include <algorithm>
#include <vector>

#include "base/half.h"
#include "shim.h"

namespace {

constexpr unsigned WARP = SHIM_WARP;

struct product {
    float *sums;
    const unsigned (&a)[4];
    unsigned b0, b1;
};

bool multiply(void *const *operands) {
    shim_lanes<product> lanes = {operands};
    shim_operand a;
    unsigned b[2][WARP];
    float sums[8][16] = {};
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < WARP; lane++) {
        a.set_lane(lane, lanes[lane].a);
        b[0][lane] = lanes[lane].b0;
        b[1][lane] = lanes[lane].b1;
    }
    shim_multiply(sums, a, b, 8);
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < WARP; lane++) {
        float *mine = lanes[lane].sums;
#pragma GCC unroll 4
        for (unsigned i = 0; i < 4; i++) mine[i] += shim_sum_of(sums, lane, i);
    }
    return true;
}

struct matrix_load {
    unsigned *out;
    const uint16_t *row;
};

template <bool Transposed> bool load_four(void *const *operands) {
    shim_lanes<matrix_load> lanes = {operands};
    const uint16_t *rows[WARP];
    for (unsigned lane = 0; lane < WARP; lane++)
        shim_check_shared(rows[lane] = lanes[lane].row, 16, 16, "ldmatrix");
    for (unsigned lane = 0; lane < WARP; lane++)
        for (unsigned i = 0, g = lane / 4, t = lane % 4; i < 4; i++) {
            auto element = [&](unsigned k) -> unsigned {
                return Transposed ? rows[8 * i + k][g] : rows[8 * i + g][k];
            };
            lanes[lane].out[i] = element(2 * t) | element(2 * t + 1) << 16;
        }
    return true;
}

void check_whole_warp(unsigned mask) {
    if (mask != 0xffffffffU) shim_fault("a shuffle or vote of part of a warp");
}

struct shuffle {
    uint64_t offered, received;
    unsigned from;
};

struct pending_copy {
    void *to;
    uint4 bytes;
    int commits; /* since it began */
};
std::vector<pending_copy> copies[SHIM_MAX_THREADS];
size_t copies_under_way;

} // namespace

void mma_16x8x16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    product mine = {sums, a, b0, b1};
    shim_meet(&mine, multiply);
}

void mma_16x8x16_halves(unsigned (&sums)[2], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    float wide[4];
    for (int i = 0; i < 4; i++) wide[i] = FLOAT_OF_HALF[sums[i / 2] >> i % 2 * 16 & 0xffff];
    mma_16x8x16(wide, a, b0, b1);
    for (int i = 0; i < 2; i++)
        sums[i] = f16_from_float(wide[2 * i]) | (unsigned)f16_from_float(wide[2 * i + 1]) << 16;
}

void load_matrices(unsigned (&out)[4], const void *row) {
    matrix_load mine = {out, static_cast<const uint16_t *>(row)};
    shim_meet(&mine, load_four<false>);
}

void load_matrices_transposed(unsigned (&out)[4], const void *row) {
    matrix_load mine = {out, static_cast<const uint16_t *>(row)};
    shim_meet(&mine, load_four<true>);
}

void __syncwarp() {
    shim_meet(nullptr, [](void *const *) { return true; });
}

uint64_t shim_read_lane(unsigned mask, uint64_t value, int lane) {
    check_whole_warp(mask);
    shuffle mine = {value, 0, (unsigned)lane % WARP};
    shim_meet(&mine, [](void *const *operands) {
        shim_lanes<shuffle> lanes = {operands};
        for (unsigned i = 0; i < WARP; i++) lanes[i].received = lanes[lanes[i].from].offered;
        return true;
    });
    return mine.received;
}

unsigned __ballot_sync(unsigned mask, int predicate) {
    check_whole_warp(mask);
    unsigned mine = predicate != 0;
    shim_meet(&mine, [](void *const *operands) {
        shim_lanes<unsigned> lanes = {operands};
        unsigned votes = 0;
        for (unsigned i = 0; i < WARP; i++) votes |= lanes[i] << i;
        for (unsigned i = 0; i < WARP; i++) lanes[i] = votes;
        return true;
    });
    return mine;
}

unsigned warp_max(unsigned value) {
    shim_meet(&value, [](void *const *operands) {
        shim_lanes<unsigned> lanes = {operands};
        unsigned largest = 0;
        for (unsigned i = 0; i < WARP; i++) largest = std::max(largest, lanes[i]);
        for (unsigned i = 0; i < WARP; i++) lanes[i] = largest;
        return true;
    });
    return value;
}

void copy_async(void *to, const void *from, bool present) {
    shim_check_shared(to, 16, 16, "cp.async");
    if ((uintptr_t)from % 16 != 0) shim_fault("cp.async from %p, which is misaligned", from);
    prefetch_to_l2(from);
    uint4 bytes = present ? *static_cast<const uint4 *>(from) : uint4{};
    copies[threadIdx.x].push_back({to, bytes, 0});
    copies_under_way++;
    memset(to, SHIM_UNSET, sizeof bytes);
}

void commit_copies() {
    for (pending_copy &copy : copies[threadIdx.x]) copy.commits++;
}

void shim_wait_for_copies(int latest) {
    std::vector<pending_copy> &mine = copies[threadIdx.x];
    auto copy = mine.begin();
    for (; copy != mine.end() && copy->commits > latest; ++copy)
        memcpy(copy->to, &copy->bytes, sizeof copy->bytes);
    copies_under_way -= copy - mine.begin();
    mine.erase(mine.begin(), copy);
}

void shim_end_async_copies() {
    if (copies_under_way) shim_fault("a thread ended without waiting for its copies");
}

void prefetch_in_bulk(const void *from, int bytes) {
    if (((uintptr_t)from | bytes) % 16 || !shim_is_device(from, bytes))
        shim_fault("a bulk prefetch of %d bytes at %p is misaligned or outside device memory",
                   bytes, from);
}

/* It changes nothing that a kernel sees, so it may come before the wait for earlier kernels. */
void prefetch_to_l2(const void *address) {
    if (!shim_is_device(address, 1)) shim_fault("%p is outside device memory", address);
}
