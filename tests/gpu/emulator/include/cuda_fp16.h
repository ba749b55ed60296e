// CUDA's half, for a host compiler. Each operation rounds its result.
#pragma once

#include <cuda.h>

struct __half {
  __fp16 value;
  __half() = default;
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  __half(T number) : value(float(number)) {}
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  operator T() const {
    return T(float(value));
  }
  __half operator-() const { return -float(value); }
};
using half = __half;

struct alignas(4) __half2 {
  half x, y;
};
using half2 = __half2;

inline float __half2float(half x) { return x.value; }
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half2 make_half2(half x, half y) { return {x, y}; }

#define BINARY(Result, name, sign) \
  inline Result name(half a, half b) { return float(a.value) sign float(b.value); }
BINARY(half, operator+, +)
BINARY(half, operator-, -)
BINARY(half, operator*, *)
BINARY(half, operator/, /)
BINARY(bool, operator<, <)
BINARY(bool, operator>, >)
BINARY(bool, operator<=, <=)
BINARY(bool, operator>=, >=)
BINARY(bool, operator==, ==)
BINARY(bool, operator!=, !=)
BINARY(bool, __hlt, <)
BINARY(bool, __hgt, >)
#undef BINARY

#define UNARY(name, function) \
  inline half name(half x) { return function(float(x.value)); }
UNARY(hexp, expf)
UNARY(hlog, logf)
UNARY(hsqrt, sqrtf)
UNARY(hrsqrt, rsqrtf)
UNARY(htanh, tanhf)
UNARY(hsin, sinf)
UNARY(hcos, cosf)
UNARY(hfloor, floorf)
UNARY(hceil, ceilf)
UNARY(__habs, fabsf)
#undef UNARY
