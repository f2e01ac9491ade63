/* The driver's side of an output. Targets use the calls in target.h. */
#pragma once

#include "convert/staging.h"
#include "convert/target.h"

/* Writes the whole output model at place->path, as far as the disk. */
lathe_status output_write_model(const target *format, const output_model *model,
                                const staging *place, const lathe_convert_options *options,
                                lathe_error *error);
