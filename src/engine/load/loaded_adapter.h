/* An adapter in memory, for as long as a model's handle or a request holds it. */
#pragma once

#include "engine/load/device.h"
#include "plan/adapter.h"

typedef struct loaded_adapter {
    adapter weights;
    prefix_name digest; /* of all that it computes, so the same in any process */
    atomic_int holders;
    account host, gpu;
    const backend *backend; /* if it has a copy */
} loaded_adapter;

/* The caller is its one holder. */
lathe_status loaded_adapter_read(const char *path, const model_spec *spec, account_kind kind,
                                 loaded_adapter **out, lathe_error *error);
/* Makes it ready for steps on `d`, whose engine may be running. */
lathe_status loaded_adapter_place(loaded_adapter *a, const device *d, lathe_error *error);

/* Both accept NULL, on any thread. The first returns `a`. */
loaded_adapter *loaded_adapter_hold(loaded_adapter *a);
void loaded_adapter_release(loaded_adapter *a);
