/* The only file that sees libmlx. No exception leaves it. */
#include "backends/mlx/library.h"

#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>

#include <mlx/compile.h>
#include <mlx/fast.h>
#include <mlx/memory.h>
#include <mlx/ops.h>
#include <mlx/transforms.h>
#include <mlx/version.h>

extern "C" {
#include "base/error.h"
}

namespace mx = mlx::core;
using mx::array;
using arrays = std::vector<array>;

struct mx_array {
    array value;
};

namespace {

struct session {
    std::mutex turn;
    std::optional<mx::Stream> stream;
    std::optional<mx::Stream> callers_stream; /* the program may use MLX too */
    std::string device_name;
    uint64_t device_bytes = 0;
    std::deque<mx_array> temporaries;
    arrays wanted;
    std::map<mx_formula *, std::function<arrays(const arrays &)>> formulas;
    lathe_error failure{};
};

/* Never destroyed: at exit, MLX's own statics may be gone first. */
session &the = *new session;

constexpr mx::Dtype TYPES[] = {mx::uint8,   mx::uint32,   mx::int32,  mx::uint64,
                               mx::float16, mx::bfloat16, mx::float32};
constexpr const char *MODES[] = {"", "affine", "mxfp4", "nvfp4"};

template <typename Action> void attempt(Action action) {
    if (the.failure.status != LATHE_OK) return;
    try {
        action();
    } catch (const std::bad_alloc &) {
        error_set(&the.failure, LATHE_ERROR_MEMORY, "out of memory");
    } catch (const std::exception &thrown) {
        bool is_memory = strstr(thrown.what(), "malloc]") != nullptr;
        error_set(&the.failure, is_memory ? LATHE_ERROR_MEMORY : LATHE_ERROR_DEVICE,
                  "MLX failed: %s", thrown.what());
    }
}

mx_array *temporary(array a) { return &the.temporaries.emplace_back(mx_array{std::move(a)}); }

template <typename Maker> mx_array *made(Maker maker) {
    mx_array *result = nullptr;
    attempt([&] { result = temporary(maker()); });
    return result;
}

const array &of(const mx_array *a) {
    if (!a) throw std::logic_error("an array is missing");
    return a->value;
}

std::optional<array> if_any(const mx_array *a) {
    return a ? std::optional(a->value) : std::nullopt;
}

arrays all_of(mx_array *const *list, int32_t count) {
    arrays result;
    for (int32_t i = 0; i < count; i++) result.push_back(of(list[i]));
    return result;
}

mx::Shape shape_of(const mx_shape &shape) { return {shape.sizes, shape.sizes + shape.rank}; }

std::pair<mx::Shape, mx::Shape> corners(const array &a, int axis, int32_t first, int32_t count) {
    mx::Shape start(a.ndim(), 0), stop = a.shape();
    size_t index = axis < 0 ? axis + a.ndim() : axis;
    start[index] = first;
    stop[index] = first + count;
    return {start, stop};
}

/* Metal's products sum in 32 bits. The CPU device's sum in their operands' type, or refuse 16 bits,
 * so there the operands are widened, and only the result is rounded. */
array operand(const array &a) {
    return the.stream->device == mx::Device::cpu ? mx::astype(a, mx::float32) : a;
}

array quantised_product(const array &x, const mx_matrix *m, bool by_rows) {
    array y = mx::quantized_matmul(operand(x), of(m->parts[MX_CODES]), of(m->parts[MX_SCALES]),
                                   if_any(m->parts[MX_OFFSETS]), by_rows, m->layout.group,
                                   m->layout.bits, MODES[m->layout.mode]);
    return mx::astype(y, x.dtype());
}

void choose_device() {
    std::string built_for = std::to_string(MLX_VERSION_MAJOR) + "." +
                            std::to_string(MLX_VERSION_MINOR) + "." +
                            std::to_string(MLX_VERSION_PATCH);
    if (!std::string(mx::version()).starts_with(built_for))
        throw std::runtime_error("lathe was built for MLX " + built_for + ", not " + mx::version() +
                                 ": build it again");
#ifdef __APPLE__
    mx::Device device = mx::Device::gpu;
#else
    mx::Device device = mx::Device::cpu;
#endif
    mx::set_default_device(device);
    if (device == mx::Device::gpu) {
        const auto &info = mx::device_info(device);
        the.device_name = std::get<std::string>(info.at("device_name"));
        the.device_bytes = std::get<size_t>(info.at("max_recommended_working_set_size"));
        mx::set_wired_limit(the.device_bytes); /* or macOS pages weights out between tokens */
    } else {
        the.device_name = "cpu";
        the.device_bytes = mx::get_memory_limit();
        mx::set_compile_mode(mx::CompileMode::no_fuse); /* fusing there runs a C++ compiler */
    }
    mx::set_cache_limit(the.device_bytes / 8); /* of freed buffers */
    the.stream = mx::new_thread_unsafe_stream(device);
}

} // namespace

/* ---- The device ---- */

lathe_status mx_open(const char **name, lathe_error *error) {
    mx_enter();
    if (!the.stream) attempt(choose_device);
    *name = the.device_name.c_str();
    return mx_leave(error);
}

void mx_enter(void) {
    the.turn.lock();
    if (!the.stream) return;
    attempt([] {
        the.callers_stream = mx::peek_default_stream(the.stream->device);
        mx::set_default_stream(*the.stream);
    });
}

lathe_status mx_leave(lathe_error *error) {
    std::lock_guard held(the.turn, std::adopt_lock);
    mx_sweep();
    the.wanted.clear();
    if (the.callers_stream) mx::set_default_stream(*the.callers_stream);
    if (error && the.failure.status != LATHE_OK) *error = the.failure;
    return std::exchange(the.failure.status, LATHE_OK);
}

uint64_t mx_spare_bytes(void) {
    return the.device_bytes - std::min<uint64_t>(mx::get_active_memory(), the.device_bytes);
}

void mx_trim(void) { attempt(mx::clear_cache); }

/* ---- Lifetimes and evaluation ---- */

void mx_sweep(void) { the.temporaries.clear(); }

void mx_hold(mx_array **slot, const mx_array *value) {
    mx_array *held = nullptr;
    if (value) attempt([&] { held = new mx_array(*value); });
    delete std::exchange(*slot, held);
}

void mx_want(const mx_array *a) {
    attempt([&] { the.wanted.push_back(of(a)); });
}

void mx_start(void) {
    mx_sweep();
    attempt([] { mx::async_eval(std::exchange(the.wanted, {})); });
}

void mx_finish(void) {
    attempt([] { mx::synchronize(*the.stream); });
}

void mx_wait(mx_array *a) {
    attempt([&] { array(of(a)).eval(); });
}

void *mx_data(mx_array *a) {
    void *data = nullptr;
    mx_wait(a);
    attempt([&] { data = a->value.data<void>(); });
    return data;
}

/* ---- Making and rearranging ---- */

mx_array *mx_empty(mx_type type, mx_shape shape) {
    size_t bytes = mx_type_bytes(type);
    for (int32_t i = 0; i < shape.rank; i++) bytes *= shape.sizes[i];
    return made([&] { return array(mx::allocator::malloc(bytes), shape_of(shape), TYPES[type]); });
}

mx_array *mx_copy_of(mx_type type, mx_shape shape, const void *values) {
    mx_array *a = mx_empty(type, shape);
    if (a) memcpy(a->value.data<void>(), values, a->value.nbytes());
    return a;
}

mx_array *mx_full(mx_type type, mx_shape shape, float value) {
    return made([&] { return mx::full(shape_of(shape), array(value, TYPES[type])); });
}

mx_array *mx_scalar(mx_type type, float value) {
    return made([&] { return array(value, TYPES[type]); });
}

mx_array *mx_range(mx_type type, int32_t first, int32_t end) {
    return made([&] { return mx::astype(mx::arange(first, end), TYPES[type]); });
}

mx_type mx_type_of(const mx_array *a) {
    int type = MX_U8;
    while (type < MX_F32 && !(a && a->value.dtype() == TYPES[type])) type++;
    return mx_type(type);
}

mx_array *mx_cast(const mx_array *a, mx_type type) {
    return made([&] { return mx::astype(of(a), TYPES[type]); });
}

mx_array *mx_reshape(const mx_array *a, mx_shape shape) {
    return made([&] { return mx::reshape(of(a), shape_of(shape)); });
}

mx_array *mx_swap_axes(const mx_array *a, int first, int second) {
    return made([&] { return mx::swapaxes(of(a), first, second); });
}

mx_array *mx_slice(const mx_array *a, int axis, int32_t first, int32_t count) {
    return made([&] {
        auto [start, stop] = corners(of(a), axis, first, count);
        return mx::slice(of(a), start, stop);
    });
}

mx_array *mx_contiguous(const mx_array *a) {
    return made([&] { return mx::contiguous(of(a)); });
}

mx_array *mx_join(mx_array *const *list, int32_t count, int axis) {
    return made([&] { return mx::concatenate(all_of(list, count), axis); });
}

mx_array *mx_pad_columns(const mx_array *a, int32_t zeros) {
    return made([&] {
        const array &x = of(a);
        std::vector<int> last_axis = {int(x.ndim()) - 1};
        return zeros ? mx::pad(x, last_axis, {0}, {zeros}, array(0, x.dtype())) : x;
    });
}

mx_array *mx_overwrite(const mx_array *a, const mx_array *update, int axis, int32_t first) {
    return made([&] {
        auto [start, stop] = corners(of(a), axis, first, of(update).shape(axis));
        return mx::slice_update(of(a), of(update), start, stop);
    });
}

mx_array *mx_take_rows(const mx_array *a, const mx_array *indexes) {
    return made([&] { return mx::take(of(a), of(indexes), 0); });
}

mx_array *mx_take_columns(const mx_array *a, const mx_array *indexes) {
    return made([&] { return mx::take_along_axis(of(a), of(indexes), -1); });
}

mx_array *mx_put_columns(const mx_array *a, const mx_array *indexes, const mx_array *values) {
    return made([&] { return mx::put_along_axis(of(a), of(indexes), of(values), -1); });
}

/* ---- Arithmetic ---- */

mx_array *mx_unary(mx_unary_op op, const mx_array *a) {
    return made([&] {
        const array &x = of(a);
        switch (op) {
        case MX_NEGATE: return mx::negative(x);
        case MX_ABS: return mx::abs(x);
        case MX_EXP: return mx::exp(x);
        case MX_LOG: return mx::log(x);
        case MX_TANH: return mx::tanh(x);
        case MX_SIGMOID: return mx::sigmoid(x);
        case MX_IS_NAN: return mx::isnan(x);
        case MX_ROW_MAX: return mx::max(x, -1, true);
        case MX_ROW_ARGMAX: return mx::argmax(x, -1, true);
        case MX_ROW_SUM: return mx::sum(x, -1, true);
        case MX_ROW_RUNNING_SUM: return mx::cumsum(x, -1);
        case MX_ROW_SOFTMAX: return mx::softmax(x, -1, true);
        case MX_ROW_SORT: return mx::sort(x, -1);
        default: return mx::argsort(x, -1);
        }
    });
}

mx_array *mx_binary(mx_binary_op op, const mx_array *a, const mx_array *b) {
    static array (*const functions[])(const array &, const array &, mx::StreamOrDevice) = {
        mx::add,         mx::subtract,    mx::multiply,   mx::divide,  mx::floor_divide,
        mx::minimum,     mx::maximum,     mx::logaddexp,  mx::greater, mx::greater_equal,
        mx::bitwise_and, mx::bitwise_xor, mx::right_shift};
    static_assert(std::size(functions) == MX_SHIFT_RIGHT + 1);
    return made([&] { return functions[op](of(a), of(b), {}); });
}

mx_array *mx_where(const mx_array *condition, const mx_array *yes, const mx_array *no) {
    return made([&] { return mx::where(of(condition), of(yes), of(no)); });
}

mx_array *mx_sum(const mx_array *a, int axis) {
    return made([&] { return mx::sum(of(a), axis); });
}

mx_array *mx_fuse(mx_formula *formula, mx_array *const *inputs, int32_t count) {
    auto trace = [formula](const arrays &placeholders) -> arrays {
        std::vector<mx_array *> handles;
        for (const array &each : placeholders) handles.push_back(temporary(each));
        return {of(formula(handles.data()))};
    };
    return made([&] {
        auto &compiled = the.formulas[formula];
        if (!compiled) compiled = mx::compile(trace, /* shapeless = */ true);
        return compiled(all_of(inputs, count))[0];
    });
}

/* ---- Matrices ---- */

mx_matrix mx_quantise(const mx_array *a, mx_layout layout) {
    mx_matrix m = {layout, {}};
    attempt([&] {
        arrays parts = mx::quantize(of(a), layout.group, layout.bits, MODES[layout.mode]);
        for (size_t i = 0; i < parts.size(); i++) m.parts[i] = temporary(parts[i]);
    });
    return m;
}

mx_array *mx_dequantise(const mx_matrix *m, mx_type type) {
    return made([&] {
        const array &codes = of(m->parts[MX_CODES]);
        if (m->layout.mode == MX_FLOATS) return mx::astype(codes, TYPES[type]);
        array scales = of(m->parts[MX_SCALES]);
        std::optional<array> offsets;
        if (m->layout.mode == MX_AFFINE) { /* it computes in their type, whatever is asked for */
            scales = mx::astype(scales, TYPES[type]);
            offsets = mx::astype(of(m->parts[MX_OFFSETS]), TYPES[type]);
        }
        return mx::dequantize(codes, scales, offsets, m->layout.group, m->layout.bits,
                              MODES[m->layout.mode], std::nullopt, TYPES[type]);
    });
}

mx_array *mx_product(const mx_array *x, const mx_matrix *m) {
    return made([&] {
        if (m->layout.mode != MX_FLOATS) return quantised_product(of(x), m, true);
        return mx::matmul(of(x), mx::swapaxes(of(m->parts[MX_CODES]), -1, -2));
    });
}

mx_array *mx_gathered_product(const mx_array *x, const mx_matrix *stack, const mx_array *chosen,
                              bool is_sorted) {
    return made([&] {
        const array &codes = of(stack->parts[MX_CODES]);
        const mx_layout &layout = stack->layout;
        array y = layout.mode == MX_FLOATS
                      ? mx::gather_mm(operand(of(x)), mx::swapaxes(operand(codes), -1, -2),
                                      std::nullopt, of(chosen), is_sorted)
                      : mx::gather_qmm(operand(of(x)), codes, of(stack->parts[MX_SCALES]),
                                       if_any(stack->parts[MX_OFFSETS]), std::nullopt, of(chosen),
                                       true, layout.group, layout.bits, MODES[layout.mode],
                                       std::nullopt, is_sorted);
        return mx::astype(y, of(x).dtype());
    });
}

mx_array *mx_blend_rows(const mx_array *shares, const mx_matrix *m) {
    return made([&] { return quantised_product(of(shares), m, false); });
}

/* ---- MLX's fused ops ---- */

mx_array *mx_rms_norm(const mx_array *x, const mx_array *gains, float epsilon) {
    return made([&] { return mx::fast::rms_norm(of(x), of(gains), epsilon); });
}

mx_array *mx_rotary(const mx_array *x, int32_t turned_columns, bool adjacent_pairs,
                    const mx_array *positions, const mx_array *divisors) {
    return made([&] {
        return mx::fast::rope(of(x), turned_columns, adjacent_pairs, std::nullopt, 1, of(positions),
                              of(divisors));
    });
}

mx_array *mx_attention(const mx_array *q, const mx_array *k, const mx_array *v, float scale,
                       int32_t window, const mx_array *sinks) {
    return made([&] {
        bool slides = window > 0 && window < of(k).shape(2);
        const char *mask = slides || of(q).shape(2) > 1 ? "causal" : "";
        /* Widening a lone query would copy its whole cache. */
        array queries = of(q).shape(2) > 1 ? operand(of(q)) : of(q);
        array out = mx::fast::scaled_dot_product_attention(
            queries, of(k), of(v), scale, slides ? window : -1, mask, std::nullopt, if_any(sinks));
        return mx::astype(out, of(q).dtype());
    });
}

mx_array *mx_convolve_columns(const mx_array *x, const mx_array *filters) {
    return made([&] { return mx::conv1d(of(x), of(filters), 1, 0, 1, of(x).shape(-1)); });
}

mx_array *mx_delta_rule(mx_array *const inputs[MX_DELTA_INPUTS], mx_array **state) {
    return made([&] {
        arrays in = all_of(inputs, MX_DELTA_INPUTS);
        arrays out =
            mx::fast::gated_delta_update(in[MX_DELTA_Q], in[MX_DELTA_K], in[MX_DELTA_V],
                                         in[MX_DELTA_DECAY], in[MX_DELTA_STRENGTH], if_any(*state));
        *state = temporary(out[1]);
        return out[0];
    });
}
