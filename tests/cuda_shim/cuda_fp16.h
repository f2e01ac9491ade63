/* Stands in for the toolkit's 16-bit floats. */
#pragma once

#include "base/half.h"

struct __half {
    unsigned short bits;
};

inline __half __float2half_rn(float value) { return {f16_from_float(value)}; }
inline float __half2float(__half value) { return float_from_f16(value.bits); }
inline __half __ushort_as_half(unsigned short bits) { return {bits}; }
inline unsigned short __half_as_ushort(__half value) { return value.bits; }
