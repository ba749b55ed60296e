// CUDA C's built-in types and functions, for a host compiler.
#pragma once

#include <math.h>
#include <sys/types.h>

#include <cstring>
#include <type_traits>
#include <utility>

#include "../../standins/emulation.h"

#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 9
#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// A vector is copied in one access, whose alignment is then checked.
#define VECTOR(Name, T, lanes, ...)                                                          \
  struct alignas(sizeof(T) * lanes < 16 ? sizeof(T) * lanes : 16) Name {                     \
    T __VA_ARGS__;                                                                           \
    typedef char Bytes __attribute__((vector_size(sizeof(T) * lanes), aligned(1)));          \
    Name() = default;                                                                        \
    Name(const Name& other) { *this = other; }                                               \
    Name& operator=(const Name& other) {                                                     \
      *(volatile Bytes*)this = *(const volatile Bytes*)&other;                               \
      return *this;                                                                          \
    }                                                                                        \
  };
#define VECTORS(name, T)                                 \
  VECTOR(name##2, T, 2, x, y)                            \
  VECTOR(name##4, T, 4, x, y, z, w)                      \
  inline name##2 make_##name##2(T x, T y) {              \
    name##2 made;                                        \
    made.x = x, made.y = y;                              \
    return made;                                         \
  }                                                      \
  inline name##4 make_##name##4(T x, T y, T z, T w) {    \
    name##4 made;                                        \
    made.x = x, made.y = y, made.z = z, made.w = w;      \
    return made;                                         \
  }
VECTORS(float, float)
VECTORS(double, double)
VECTORS(char, signed char)
VECTORS(uchar, unsigned char)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(longlong, long long)
VECTORS(ulonglong, unsigned long long)

template <class A, class B, class = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>
std::common_type_t<A, B> max(A a, B b) {
  return a > b || b != b ? a : b;
}
template <class A, class B, class = std::enable_if_t<std::is_arithmetic_v<A> && std::is_arithmetic_v<B>>>
std::common_type_t<A, B> min(A a, B b) {
  return a < b || b != b ? a : b;
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
// As the programming guide defines it, and so NaN for a negative base.
#define __powf(x, y) exp2f((y) * log2f(x))
#ifdef USE_FAST_MATH
#define powf __powf
#endif

#if __CUDA_ARCH__ >= 610
inline int __dp4a(int a, int b, int sum) {
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}
#endif

inline void __syncthreads() { emulate_barrier(); }
inline void __syncwarp(unsigned mask = ~0u) { emulate_warp_barrier(mask); }
inline unsigned __activemask() { return emulate_active_mask(); }
inline unsigned emulated_lane() { return emulate_thread() % WARP_THREADS; }

template <class T>
T emulated_exchange(unsigned mask, T value, unsigned from) {
  uint64_t bits = 0;
  std::memcpy(&bits, (void*)&value, sizeof value);
  bits = emulate_exchange(mask, bits, from);
  std::memcpy((void*)&value, &bits, sizeof value);
  return value;
}
template <class T>
T __shfl_sync(unsigned mask, T value, int from, int width = WARP_THREADS) {
  return emulated_exchange(mask, value, emulated_lane() / width * width + from % width);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = WARP_THREADS) {
  unsigned lane = emulated_lane();
  return emulated_exchange(mask, value, lane % width + distance < unsigned(width) ? lane + distance : lane);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = WARP_THREADS) {
  unsigned lane = emulated_lane();
  return emulated_exchange(mask, value, lane % width >= distance ? lane - distance : lane);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int = WARP_THREADS) {
  return emulated_exchange(mask, value, emulated_lane() ^ bits);
}

template <class... Parameters, size_t... Number>
void emulated_call(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Number...>) {
  kernel(*static_cast<Parameters*>(arguments[Number])...);
}
template <class... Parameters>
void emulated_call(void (*kernel)(Parameters...), void** arguments) {
  emulated_call(kernel, arguments, std::index_sequence_for<Parameters...>());
}
