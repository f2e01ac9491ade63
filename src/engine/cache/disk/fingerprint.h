/* A digest of all that a loaded model's cache depends on, apart from its requests: the weights, the
 * settings, the code that runs them, and the layout of a block. */
#pragma once

#include "engine/cache/disk/store.h"
#include "engine/load/device.h"

/* Reads the weights once, and remembers their digests in `store` until their files change. */
lathe_status fingerprint_model(const model_spec *spec, const device *d, disk_store *store,
                               prefix_name *fingerprint, lathe_error *error);
