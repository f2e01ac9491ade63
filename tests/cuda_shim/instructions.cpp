/* Instructions that the kernels write in PTX. */
#include <instructions.h>

#include <vector>

#include "base/half.h"
#include "shim.h"

extern unsigned char block_memory[];

namespace {

constexpr unsigned WARP = 32;

float half_in(unsigned pair, int index) { return FLOAT_OF_HALF[pair >> 16 * index & 0xffff]; }

/* The last lane to arrive works for the whole warp. No other warp runs until all have left. */
template <class Operands, class Work> void meet(Operands &mine, Work work) {
    static Operands *lanes[WARP];
    static unsigned arrived;
    shim_note_warp_call(lanes);
    lanes[threadIdx.x % WARP] = &mine;
    if (++arrived % WARP == 0) work(lanes);
    __syncwarp();
}

void check_shared(const void *address, const char *instruction) {
    size_t at = static_cast<const unsigned char *>(address) - block_memory;
    if (at % 16 != 0 || at >= SHIM_SHARED_LIMIT)
        shim_fault("%s at %p, which is misaligned or not shared memory", instruction, address);
}

struct product {
    float *sums;
    unsigned a[4], b[2];
};

template <int Depth> void multiply(product *(&lanes)[WARP]) {
    using four = float __attribute__((vector_size(16)));
    float a[16][Depth];
    four b[Depth][2];
    for (unsigned lane = 0; lane < WARP; lane++)
        for (int i = 0; i < Depth / 4; i++) {
            unsigned g = lane / 4, k = lane % 4 * 2 + i % 2 + i / 2 * 8;
            a[g][k] = half_in(lanes[lane]->a[i / 2 * 2], i % 2);
            a[g + 8][k] = half_in(lanes[lane]->a[i / 2 * 2 + 1], i % 2);
            b[k][g / 4][g % 4] = half_in(lanes[lane]->b[i / 2], i % 2);
        }
    for (int row = 0; row < 16; row++) {
        four sums[2] = {};
        for (int k = 0; k < Depth; k++) {
            sums[0] += a[row][k] * b[k][0];
            sums[1] += a[row][k] * b[k][1];
        }
        for (int column = 0; column < 8; column++)
            lanes[row % 8 * 4 + column / 2]->sums[row / 8 * 2 + column % 2] +=
                sums[column / 4][column % 4];
    }
}

struct matrix_load {
    unsigned *out;
    const uint16_t *row;
};

template <bool Transposed> void load_four(matrix_load *(&lanes)[WARP]) {
    for (unsigned lane = 0; lane < WARP; lane++) {
        check_shared(lanes[lane]->row, "ldmatrix");
        for (unsigned i = 0, g = lane / 4, t = lane % 4; i < 4; i++) {
            auto element = [&](unsigned k) -> unsigned {
                return Transposed ? lanes[8 * i + k]->row[g] : lanes[8 * i + g]->row[k];
            };
            lanes[lane]->out[i] = element(2 * t) | element(2 * t + 1) << 16;
        }
    }
}

struct pending_copy {
    void *to;
    uint4 bytes;
    int commits; /* since it began */
};
std::vector<pending_copy> copies[SHIM_MAX_THREADS];

} // namespace

void mma_16x8x8(float (&sums)[4], unsigned a0, unsigned a1, unsigned b) {
    product mine = {sums, {a0, a1}, {b}};
    meet(mine, [](auto &lanes) { multiply<8>(lanes); });
}

void mma_16x8x16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    product mine = {sums, {a[0], a[1], a[2], a[3]}, {b0, b1}};
    meet(mine, [](auto &lanes) { multiply<16>(lanes); });
}

void load_matrices(unsigned (&out)[4], const void *row) {
    matrix_load mine = {out, static_cast<const uint16_t *>(row)};
    meet(mine, [](auto &lanes) { load_four<false>(lanes); });
}

void load_matrices_transposed(unsigned (&out)[4], const void *row) {
    matrix_load mine = {out, static_cast<const uint16_t *>(row)};
    meet(mine, [](auto &lanes) { load_four<true>(lanes); });
}

uint64_t shim_read_lane(unsigned mask, uint64_t value, int lane) {
    if (mask != 0xffffffffU) shim_fault("a shuffle of part of a warp");
    struct {
        uint64_t offered, received;
        unsigned from;
    } mine = {value, 0, (unsigned)lane % WARP};
    meet(mine, [](auto &lanes) {
        for (auto *each : lanes) each->received = lanes[each->from]->offered;
    });
    return mine.received;
}

void copy_async(void *to, const void *from, bool present) {
    check_shared(to, "cp.async");
    if ((uintptr_t)from % 16 != 0) shim_fault("cp.async from %p, which is misaligned", from);
    prefetch_to_l2(from);
    uint4 bytes = present ? *static_cast<const uint4 *>(from) : uint4{};
    copies[threadIdx.x].push_back({to, bytes, 0});
    memset(to, 0xff, sizeof bytes);
}

void commit_copies() {
    for (pending_copy &copy : copies[threadIdx.x]) copy.commits++;
}

void shim_wait_for_copies(int latest) {
    std::vector<pending_copy> &mine = copies[threadIdx.x];
    auto copy = mine.begin();
    for (; copy != mine.end() && copy->commits > latest; ++copy)
        memcpy(copy->to, &copy->bytes, sizeof copy->bytes);
    mine.erase(mine.begin(), copy);
}

void shim_expect_no_copies() {
    if (!copies[threadIdx.x].empty()) shim_fault("a thread ended without waiting for its copies");
}

/* It changes nothing that a kernel sees, so it may come before the wait for earlier kernels. */
void prefetch_to_l2(const void *address) {
    if (!shim_is_device(address, 1)) shim_fault("%p is outside device memory", address);
}

int dot_bytes(unsigned codes, int signed_codes, int sum) {
#pragma GCC unroll 4
    for (int shift = 0; shift < 32; shift += 8)
        sum += (unsigned char)(codes >> shift) * (signed char)(signed_codes >> shift);
    return sum;
}

unsigned fma_halves(unsigned a, unsigned b, unsigned c) {
    auto half = [&](int i) -> unsigned {
        return f16_from_float(half_in(a, i) * half_in(b, i) + half_in(c, i));
    };
    return half(0) | half(1) << 16;
}
