#include "engine/load/device.h"

#include <inttypes.h>
#include <string.h>

#include "backends/cpu/cpu.h"
#include "base/common.h"
#include "base/error.h"
#include "base/memory.h"
#include "engine/cache/disk/disk_cache.h"
#include "engine/cache/score_cache.h"
#include "engine/load/cache_budget.h"
#include "engine/load/plugin.h"
#include "plan/reference.h"
#include "plan/totals.h"

/* The defaults for a kind of device. */
typedef struct device_class {
    int32_t step_tokens;
    int32_t shared_chunk; /* bounds the gap that a prompt makes in other people's replies */
    int32_t max_running;
    int32_t contexts;    /* that the cache holds... */
    int64_t fewest_kept; /* ...or this many tokens, if that is more */
    bool cache_in_host_memory;
} device_class;

static const device_class HOST = {512, 64, 64, 4, 1 << 14, true};
static const device_class GPU = {2048, 1024, 256, 16, 1 << 19, false};
static const device_class UNIFIED = {2048, 256,     32,
                                     4,    1 << 14, true}; /* a GPU in the host's memory */

enum {
    PROMPT_OUTPUTS = 64,   /* rows of a step kept for scoring prompts */
    SMALLEST_CACHE = 4096, /* tokens; short of memory, paging beats refusing to run */
    USEFUL_CACHE = 8192,   /* tokens; weights leave a GPU to make room for this many */
};

/* An estimate of what a model's tokenizer and engine take on the host. */
enum { HOST_BYTES_EACH_TOKEN = 256, HOST_BYTES_EACH_MODEL = 4 << 20 };
enum { GPU_ATTEMPTS = 5 };

/* One call that opens a device. */
typedef struct opening {
    device *device;
    const model_spec *spec;
    account_kind kind;
    bool is_shared;
    int64_t host_taken, gpu_taken; /* by an earlier trial, which the ledgers do not remember */
} opening;

static int64_t spare_bytes(device *d, const model_spec *spec) {
    if (d->gpu.ledger)
        return cache_budget_on_gpu(spec->plan, (int64_t)memory_room(&d->gpu.source, MEMORY_SHARED));
    return cache_budget_on_host(spec->plan, (int64_t)memory_room(&d->host.source, MEMORY_SHARED));
}

/* A sequence needs its whole window, so only a shorter context can make a very wide one fit. */
static int32_t context_within(const model_spec *spec, int64_t spare) {
    int32_t context = model_spec_context(spec);
    if (spec->options.context || !spec->plan->window) return context;
    uint64_t block_bytes =
        model_spec_cache_bytes(spec, CACHE_WINDOW) + model_spec_cache_bytes(spec, CACHE_FULL);
    int64_t blocks = spare / 4 * 3 / (int64_t)block_bytes; /* checkpoints may take the rest */
    int64_t tokens = max64(blocks * KV_BLOCK_TOKENS, SMALLEST_CACHE);
    return tokens < spec->plan->window ? min64(context, tokens) : context;
}

/* `spare` is what the windows and states have left. */
static int64_t wanted_cache_tokens(const model_spec *spec, const device_class *class,
                                   int32_t context, int64_t spare) {
    int64_t affordable =
        class->cache_in_host_memory
            ? max64(spare, 0) / max64((int64_t)model_spec_kv_bytes_per_token(spec), 1)
            : INT64_MAX;
    int64_t tokens = spec->options.kv_tokens;
    if (tokens == 0) {
        tokens = max64((int64_t) class->contexts * context, class->fewest_kept);
        /* A GPU's memory is scarce, so few sequences must not fill as much as a server's. */
        if (!class->cache_in_host_memory && spec->options.max_running)
            tokens =
                min64(tokens, round_up(context, KV_BLOCK_TOKENS) * 2 * spec->options.max_running);
        tokens = min64(tokens, max64(affordable, SMALLEST_CACHE));
        tokens = max64(tokens - tokens % KV_BLOCK_TOKENS, spec->options.context);
    }
    if (tokens > affordable)
        model_spec_log(spec, true,
                       "memory is short: it has room for the weights and %" PRId64
                       " of the cache's %" PRId64 " tokens",
                       affordable, tokens);
    return tokens;
}

static scheduler_limits limits_for(const model_spec *spec, const device_class *class) {
    int32_t running = spec->options.max_running ? spec->options.max_running : class->max_running;
    if (spec->traits.is_encoder)
        return (scheduler_limits){
            .max_sequences = running,
            .max_tokens = max64(max64(class->step_tokens, 2 * running), model_spec_context(spec)),
            .max_outputs = running + 1,
            .packed_tokens = class->step_tokens};
    return (scheduler_limits){.max_sequences = running,
                              .max_tokens = max64(class->step_tokens, 2 * running),
                              .max_outputs = running + PROMPT_OUTPUTS,
                              .shared_chunk = class->shared_chunk,
                              .cache.original_context = spec->plan->original_context};
}

/* The back end may have had room for fewer blocks than were wanted. */
static lathe_status settle_context(device *d, const model_spec *spec, lathe_error *error) {
    int64_t tokens = d->info.blocks * KV_BLOCK_TOKENS;
    int64_t needed = max64(spec->options.context, 1);
    if (tokens < needed)
        return FAIL(error, LATHE_ERROR_MEMORY,
                    "%s has memory to cache only %" PRId64
                    " tokens: use a smaller context or model",
                    d->info.device, tokens);
    if (tokens < spec->options.kv_tokens)
        model_spec_log(spec, true,
                       "%s has memory to cache only %" PRId64 " of the %" PRId64 " tokens",
                       d->info.device, tokens, spec->options.kv_tokens);
    d->limits.cache.counts[CACHE_FULL] = (int32_t)d->info.blocks;
    d->context = min64(d->context, tokens);
    return LATHE_OK;
}

/* ---- A model larger than the GPU ---- */

static void offer_host(const model_spec *spec, runner_options *options) {
    const lathe_model_options *asked = &spec->options;
    int64_t tokens = max64(asked->context, asked->kv_tokens);
    if (tokens == 0) tokens = min64(options->context, USEFUL_CACHE);
    options->host = &cpu_backend;
    options->needed_blocks = divide_up(tokens, KV_BLOCK_TOKENS);
    options->is_placed = asked->cpu_expert_layers || asked->cpu_layers;
    options->placement = (placement){asked->cpu_expert_layers > 0 || asked->cpu_layers > 0,
                                     (int32_t)max64(asked->cpu_expert_layers, 0),
                                     (int32_t)max64(asked->cpu_layers, 0)};
}

static void adapt_to_placement(device *d, const model_spec *spec, bool was_asked_for) {
    const runner_info *info = &d->info;
    if (!info->host_weight_bytes) return;
    d->limits.shared_chunk = HOST.shared_chunk;
    /* Otherwise they are of ops that the GPU lacks, which the back end has warned of. */
    if (!info->placement.expert_layers && !info->placement.layers) return;
    model_spec_log(spec, !was_asked_for,
                   "%s%.0f of %.0f MB of weights run on the CPU (--cpu-experts %d --cpu-layers %d)",
                   was_asked_for ? "" : "the GPU is too small for the whole model: ",
                   (double)info->host_weight_bytes / 1e6, (double)info->weight_bytes / 1e6,
                   info->placement.expert_layers, info->placement.layers);
    if (info->conveys_from)
        model_spec_log(spec, false, "prompts of %d tokens or more bring them to the GPU",
                       info->conveys_from);
}

/* ---- Opening ---- */

/* MLX allocates by itself and gives nothing back, so the plan's sizes are taken for it. */
static lathe_status take_for_backend(device *d, const model_spec *spec, runner_options *options,
                                     lathe_error *error) {
    memory_source *host = &d->host.source;
    uint64_t bytes = plan_totals_of(spec->plan).all.bytes +
                     options->window_blocks * model_spec_cache_bytes(spec, CACHE_WINDOW) +
                     options->states * model_spec_cache_bytes(spec, CACHE_STATE);
    uint64_t room = memory_room(host, MEMORY_FIXED);
    int64_t block_bytes = max64((int64_t)model_spec_cache_bytes(spec, CACHE_FULL), 1);
    options->blocks = min64(options->blocks, ((int64_t)room - (int64_t)bytes) / block_bytes);
    if (options->blocks > 0 && memory_take(host, (int64_t)bytes + options->blocks * block_bytes))
        return LATHE_OK;
    return FAIL(
        error, LATHE_ERROR_MEMORY,
        "the model needs %.0f MB of memory beside its cache and %.0f MB is available: close "
        "other programs, or use a smaller model or quantisation",
        (double)bytes / 1e6, (double)room / 1e6);
}

static lathe_status size_and_prepare(const opening *o, const device_class *class,
                                     lathe_error *error) {
    device *d = o->device;
    const model_spec *spec = o->spec;
    const backend *chosen = d->backend;
    d->limits = limits_for(spec, class);
    int64_t spare = spare_bytes(d, spec);
    int32_t context = context_within(spec, spare);
    spare -= cache_budget_divide(spec, spare, context, &d->limits);
    int64_t cache_tokens = wanted_cache_tokens(spec, class, context, spare);
    d->context = min64(context, cache_tokens);
    runner_options options = {.threads = spec->options.threads,
                              .kv_type = spec->kv_type,
                              .max_tokens = d->limits.max_tokens,
                              .max_sequences = d->limits.max_sequences,
                              .max_outputs = d->limits.max_outputs,
                              .context = d->context,
                              .blocks = divide_up(cache_tokens, KV_BLOCK_TOKENS),
                              .window_blocks = d->limits.cache.counts[CACHE_WINDOW],
                              .states = d->limits.cache.counts[CACHE_STATE],
                              .no_graphs = spec->options.no_graphs,
                              .host_memory = &d->host.source,
                              .only_counts = o->kind != ACCOUNT_REAL};
    if (d->gpu.ledger) {
        offer_host(spec, &options);
        options.gpu_memory = &d->gpu.source;
    }
    if (o->is_shared && chosen->resize_cache)
        options.cache_step_bytes = account_step_bytes(d->gpu.ledger ? &d->gpu : &d->host);
    if (class == &UNIFIED) TRY(take_for_backend(d, spec, &options, error));
    if (options.only_counts && !chosen->resize_cache) {
        d->info.blocks = options.blocks;
        return LATHE_OK;
    }
    runner *prepared = NULL;
    TRY(chosen->prepare(spec->plan, &options, &prepared, &d->info, error));
    d->runner = prepared;
    d->limits.cache.keeps_states = d->info.keeps_states;
    cache_budget_settle(spec, &d->info, &d->limits.cache);
    return LATHE_OK;
}

/* From the start, for the host's part: a GPU's attempt may have taken some of that too. */
static lathe_status attempt(const opening *o, const device_class *class, lathe_error *error) {
    account *host = &o->device->host;
    account_close(host);
    account_open(host, &host_ledger, o->kind, memory_available);
    host->assumed = o->host_taken;
    int64_t bytes = HOST_BYTES_EACH_MODEL +
                    (int64_t)HOST_BYTES_EACH_TOKEN * o->spec->traits.vocabulary +
                    score_cache_bytes(model_spec_context(o->spec)) + disk_cache_memory(o->spec);
    if (!o->is_shared || memory_take(&host->source, bytes))
        return size_and_prepare(o, class, error);
    return FAIL(error, LATHE_ERROR_MEMORY,
                "the tokenizer and the engine need %.0f MB of memory and %.0f MB is available",
                (double)bytes / 1e6, (double)memory_room(&host->source, MEMORY_FIXED) / 1e6);
}

static void settle_accounts(device *d, const model_spec *spec) {
    const runner_info *info = &d->info;
    cache_terms terms = {0};
    if (info->cache_step) {
        int64_t asked = max64(spec->options.context, spec->options.kv_tokens);
        int64_t tokens = max64(asked, min64(d->context, ASSURED_CONTEXT));
        int64_t blocks = round_up(divide_up(tokens, KV_BLOCK_TOKENS), info->cache_step);
        int64_t each = (int64_t)info->growing_block_bytes;
        terms = (cache_terms){.step = info->cache_step * each,
                              .most = info->blocks * each,
                              .promised = min64(blocks, info->blocks) * each};
        d->cache_account = d->gpu.ledger ? &d->gpu : &d->host;
    }
    account_settle(&d->host, d->cache_account == &d->host ? terms : (cache_terms){0});
    account_settle(&d->gpu, terms);
}

/* A plug-in cannot do this as it goes: only this program knows which bytes are a file's. */
static void release_weights(const plan *p) {
    for (const op *o = p->ops; o < p->ops + p->op_count; o++) {
        op_weights first = op_weights_of(o, 0);
        if (first.table) weight_release_rows(first.table, 0, first.table->rows);
        for (int32_t set = 0; set < first.sets; set++) {
            op_weights each = op_weights_of(o, set);
            for (int32_t i = 0; i < each.matrix_count; i++)
                weight_release_rows(each.matrices[i], 0, each.matrices[i]->rows);
        }
    }
}

static lathe_status prepare_plan(const opening *o, const backend *chosen, const device_class *class,
                                 lathe_error *error) {
    device *d = o->device;
    const model_spec *spec = o->spec;
    *d = (device){.backend = chosen, .plan = spec->plan};
    if (chosen->spare_memory) account_open(&d->gpu, &gpu_ledger, o->kind, chosen->spare_memory);
    d->gpu.assumed = o->gpu_taken;
    double start = seconds_now();
    lathe_status status = attempt(o, class, error);
    /* A GPU may refuse memory that it had said was free. */
    for (int i = 1; i < GPU_ATTEMPTS && status == LATHE_ERROR_MEMORY && d->gpu.fixed; i++) {
        model_spec_log(spec, true, "the GPU refused %.0f MB: trying with less",
                       (double)d->gpu.fixed / 1e6);
        account_retry(&d->gpu);
        status = attempt(o, class, error);
    }
    if (status == LATHE_OK) status = settle_context(d, spec, error);
    if (status != LATHE_OK) {
        device_close(d);
        return status;
    }
    settle_accounts(d, spec);
    if (class != &HOST && o->kind == ACCOUNT_REAL) release_weights(spec->plan);
    d->reads_files = class == &HOST || d->info.placement.tables;
    if (d->info.warning.status != LATHE_OK)
        model_spec_log(spec, true, "%s", d->info.warning.message);
    adapt_to_placement(d, spec, spec->options.cpu_expert_layers || spec->options.cpu_layers);
    model_spec_log(spec, false, "prepared %.1f MB of weights on %s in %.2f s",
                   (double)d->info.weight_bytes / 1e6, d->info.device, seconds_now() - start);
    return LATHE_OK;
}

/* By a trial: whether all of this plan's weights would be in the device's own memory. */
static bool fits_whole(const opening *o, plan *tried, const backend *chosen,
                       const device_class *class, lathe_error *error) {
    model_spec quiet = *o->spec;
    quiet.plan = tried;
    quiet.options.log = NULL;
    device d;
    opening trial = *o;
    trial.device = &d;
    trial.spec = &quiet;
    if (trial.kind == ACCOUNT_REAL) trial.kind = ACCOUNT_TRIAL;
    if (prepare_plan(&trial, chosen, class, error) != LATHE_OK) return false;
    device_close(&d);
    return !d.info.mapped_bytes && !d.info.placement.expert_layers && !d.info.placement.layers;
}

static lathe_status prepare_with_head(const opening *o, const backend *chosen,
                                      const device_class *class, lathe_error *error) {
    const model_spec *spec = o->spec;
    lathe_error cause = {.status = LATHE_ERROR_MEMORY,
                         .message = "there is room only for the model itself"};
    if (!spec->head_was_named && !fits_whole(o, spec->plan, chosen, class, &cause) &&
        fits_whole(o, spec->headless_plan, chosen, class, NULL))
        return FAIL(error, cause.status, "%s", cause.message);
    return prepare_plan(o, chosen, class, error);
}

/* A draft head that nobody named is left out if it would stop the model or crowd its weights. */
static lathe_status prepare(const opening *o, const backend *chosen, const device_class *class,
                            lathe_error *error) {
    const plan *p = o->spec->plan;
    if (!plan_has_head(p)) return prepare_plan(o, chosen, class, error);
    lathe_error cause = {0};
    bool is_taken = chosen->supports(&p->ops[p->draft.first], NULL);
    lathe_status status = is_taken ? prepare_with_head(o, chosen, class, &cause)
                                   : FAIL(&cause, LATHE_ERROR_UNSUPPORTED,
                                          "the %s back end runs no draft heads", chosen->name);
    if (status == LATHE_OK) return LATHE_OK;
    if (o->spec->head_was_named) return FAIL(error, status, "%s", cause.message);
    model_spec headless = *o->spec;
    headless.plan = headless.headless_plan;
    opening again = *o;
    again.spec = &headless;
    TRY(prepare_plan(&again, chosen, class, error));
    model_spec_log(o->spec, is_taken, "running without the model's draft head: %s", cause.message);
    return LATHE_OK;
}

typedef struct plugin_device {
    const char *name, *title, *variable, *file;
    const device_class *class;
} plugin_device;

static const plugin_device CUDA = {"cuda", "CUDA", "LATHE_CUDA_PLUGIN", "liblathe-cuda.so", &GPU};
static const plugin_device MLX = {"mlx", "MLX", "LATHE_MLX_PLUGIN", "liblathe-mlx.so", &UNIFIED};

/* Elsewhere MLX has only its CPU device, which is far slower than our own. */
#ifdef __APPLE__
static const plugin_device *const BEST = &MLX;
#else
static const plugin_device *const BEST = &CUDA;
#endif

static lathe_status prepare_plugin(const opening *o, const plugin_device *plugin,
                                   lathe_error *error) {
    const model_spec *spec = o->spec;
    const backend *loaded = NULL;
    TRY(plugin_load(plugin->variable, plugin->file, &loaded, error));
    if (plugin == &MLX && (spec->options.cpu_layers > 0 || spec->options.cpu_expert_layers > 0))
        model_spec_log(spec, true,
                       "MLX runs the whole model, so no layers or experts go to the CPU");
    return prepare(o, loaded, plugin->class, error);
}

static lathe_status prepare_best(const opening *o, lathe_error *error) {
    lathe_error cause = {0};
    /* A GPU would hand most of an encoder's ops back. */
    if (o->spec->traits.is_encoder) return prepare(o, &cpu_backend, &HOST, error);
    lathe_status status = prepare_plugin(o, BEST, &cause);
    if (status == LATHE_OK) return LATHE_OK;
    if (status != LATHE_ERROR_NOT_FOUND)
        model_spec_log(o->spec, true, "using the CPU, as %s failed: %s", BEST->title,
                       cause.message);
    return prepare(o, &cpu_backend, &HOST, error);
}

static lathe_status prepare_named(const opening *o, const backend *forced, lathe_error *error) {
    const char *name = o->spec->options.device;
    *o->device = (device){0};
    if (forced) return prepare(o, forced, &HOST, error);
    if (strcmp(name, "auto") == 0) return prepare_best(o, error);
    if (strcmp(name, "cpu") == 0) return prepare(o, &cpu_backend, &HOST, error);
    if (strcmp(name, "reference") == 0) return prepare(o, &reference_backend, &HOST, error);
    const plugin_device *plugin = strcmp(name, MLX.name) == 0 ? &MLX : &CUDA;
    if (strcmp(name, plugin->name) != 0)
        return FAIL(error, LATHE_ERROR_ARGUMENT,
                    "device is \"%s\", but this build has only auto, cpu, cuda, mlx and reference",
                    name);

    lathe_error cause = {0};
    lathe_status status = prepare_plugin(o, plugin, &cause);
    if (status == LATHE_OK) return LATHE_OK;
    /* To the caller, "not found" would be about the model. */
    if (status == LATHE_ERROR_NOT_FOUND) status = LATHE_ERROR_DEVICE;
    return FAIL(error, status, "cannot use the device %s: %s", name, cause.message);
}

lathe_status device_open(device *d, const model_spec *spec, const backend *forced,
                         lathe_error *error) {
    return prepare_named(&(opening){d, spec, .kind = ACCOUNT_REAL}, forced, error);
}

lathe_status device_open_shared(device *d, const model_spec *spec, const backend *forced,
                                account_kind kind, lathe_error *error) {
    return prepare_named(&(opening){d, spec, kind, .is_shared = true}, forced, error);
}

lathe_status device_try_with_draft(device *d, const model_spec *spec, const model_spec *draft,
                                   account_kind kind, lathe_error *error) {
    TRY(prepare_named(&(opening){d, draft, .kind = kind}, NULL, error));
    opening model = {d, spec, kind, true, d->host.fixed, d->gpu.fixed};
    device_close(d);
    return prepare_named(&model, NULL, error);
}

void device_close(device *d) {
    if (d->runner) d->backend->free(d->runner);
    d->runner = NULL;
    account_close(&d->gpu);
    account_close(&d->host);
}
