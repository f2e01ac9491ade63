/* The plain twin of every back end: each op on its own, in floats, on one thread. */
#pragma once

#include "plan/backend.h"

/* Its cache holds floats, whatever the options ask for. It traces every value. */
extern const backend reference_backend;
