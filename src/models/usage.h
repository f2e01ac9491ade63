/* How a model's makers mean it to be used, whatever its family. */
#pragma once

#include "models/family.h"
#include "models/loader.h"

void usage_read_sampling(loader *l, model_traits *traits);
void usage_read_pooling(loader *l, model_traits *traits);
