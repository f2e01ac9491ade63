/* The CPU back end. */
#pragma once

#include "plan/backend.h"

extern const backend cpu_backend;
