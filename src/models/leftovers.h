/* Tensors that no op reads: what a trainer left behind, or mathematics that the plan lacks. */
#pragma once

#include "models/family.h"
#include "models/loader.h"

/* Counts the first kind in `traits`, and fails the loader on the second. */
void leftovers_check(loader *l, model_traits *traits);
