/* How a model's makers mean it to be used, whatever its family. */
#pragma once

#include "models/family.h"
#include "models/loader.h"

void usage_read_sampling(loader *l, model_traits *traits);
void usage_read_pooling(loader *l, model_traits *traits);
/* By a GGUF key, or by the settings of a pooling module, which may be NULL. */
void usage_choose_pooling(loader *l, json_object *file, model_traits *traits);

/* A file in the model's folder, or NULL. The caller releases it. */
json_object *usage_read_json(loader *l, const char *name);
