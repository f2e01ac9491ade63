/* From a LoRA adapter's file, PEFT's or GGUF, to an adapter for a plan of either format. */
#pragma once

#include "base/memory.h"
#include "formats/model_file.h"
#include "plan/adapter.h"

/* `p` was built from `base`. A tensor that fits none of its matrices is refused by name. The
 * adapter's bytes are taken from `memory`, and it keeps no file open. Free `*out` either way. */
lathe_status lora_read(const char *path, const model_file *base, const plan *p,
                       memory_source *memory, adapter *out, lathe_error *error);
void lora_free(adapter *a);
