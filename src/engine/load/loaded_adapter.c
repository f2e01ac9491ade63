#include "engine/load/loaded_adapter.h"

#include <stdlib.h>

#include "base/error.h"
#include "models/lora.h"

lathe_status loaded_adapter_read(const char *path, const model_spec *spec, account_kind kind,
                                 loaded_adapter **out, lathe_error *error) {
    *out = NULL;
    loaded_adapter *a = calloc(1, sizeof *a);
    if (!a) return FAIL_MEMORY(error);
    atomic_init(&a->holders, 1);
    account_open(&a->host, &host_ledger, kind, memory_available);
    lathe_status status =
        lora_read(path, spec->source, spec->plan, &a->host.source, &a->weights, error);
    account_settle(&a->host, (cache_terms){0});
    if (status != LATHE_OK) {
        loaded_adapter_release(a);
        return status;
    }
    const adapter *read = &a->weights;
    a->digest = prefix_name_add(a->digest, read->pairs, read->op_count * sizeof *read->pairs);
    a->digest = prefix_name_add(a->digest, read->halves, read->bytes);
    *out = a;
    return LATHE_OK;
}

lathe_status loaded_adapter_place(loaded_adapter *a, const device *d, lathe_error *error) {
    static pthread_mutex_t uploading = PTHREAD_MUTEX_INITIALIZER;
    if (!d->backend->runs_adapters)
        return FAIL(error, LATHE_ERROR_UNSUPPORTED,
                    "the %s back end does not run LoRA adapters: use --device cpu",
                    d->backend->name);
    if (!d->backend->upload_adapter) return LATHE_OK;
    a->backend = d->backend;
    pthread_mutex_lock(&uploading);
    account_open(&a->gpu, &gpu_ledger, ACCOUNT_REAL, d->backend->spare_memory);
    lathe_status status = d->backend->upload_adapter(d->runner, &a->weights, &a->gpu.source, error);
    account_settle(&a->gpu, (cache_terms){0});
    pthread_mutex_unlock(&uploading);
    return status;
}

loaded_adapter *loaded_adapter_hold(loaded_adapter *a) {
    if (a) atomic_fetch_add(&a->holders, 1);
    return a;
}

void loaded_adapter_release(loaded_adapter *a) {
    if (!a || atomic_fetch_sub(&a->holders, 1) > 1) return;
    if (a->backend) a->backend->release_adapter(&a->weights);
    lora_free(&a->weights);
    account_close(&a->gpu);
    account_close(&a->host);
    free(a);
}
