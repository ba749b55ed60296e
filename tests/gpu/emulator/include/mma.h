// CUDA's warp matrix functions, for a host compiler. A warp's first lane holds each whole fragment, which is
// as good as any layout, since a kernel may assume none. All lanes must arrive, as on a GPU.
#pragma once

#include <cuda_fp16.h>

#define UNTRACED __attribute__((no_sanitize("coverage"), noinline))

namespace nvcuda::wmma {

struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };

constexpr int SIDE = 16;

template <class Use, int M, int N, int K, class T, class Layout = void>
struct fragment {
  static_assert(M == SIDE && N == SIDE && K == SIDE);
  float values[SIDE][SIDE];
};

inline bool leads_warp() {
  emulate_warp_barrier(~0u);
  return emulated_lane() == 0;
}

template <class T>
void check_rows(const T* start, unsigned stride, bool writes) {
  if (uintptr_t(start) % 32 != 0 || stride * sizeof(T) % 16 != 0) {
    emulate_fault("gives wmma a pointer that is not aligned to 32 bytes, or a stride that is not to 16");
  }
  for (int row = 0; row < SIDE; row++) {
    for (size_t at = 0; at < SIDE * sizeof(T); at += 16) {
      emulate_access((const char*)(start + row * stride) + at, 16, writes);
    }
  }
}

template <class Fragment>
UNTRACED void fill_fragment(Fragment& to, float value) {
  for (int i = 0; i < SIDE * SIDE && emulated_lane() == 0; i++) {
    to.values[i / SIDE][i % SIDE] = value;
  }
}

template <class Use, class T, class Layout>
UNTRACED void load_matrix_sync(fragment<Use, SIDE, SIDE, SIDE, T, Layout>& to, const T* from, unsigned stride) {
  if (!leads_warp()) {
    return;
  }
  check_rows(from, stride, false);
  for (int i = 0; i < SIDE; i++) {
    for (int j = 0; j < SIDE; j++) {
      (std::is_same_v<Layout, row_major> ? to.values[i][j] : to.values[j][i]) = from[i * stride + j].value;
    }
  }
}

template <class T>
UNTRACED void store_matrix_sync(T* to, const fragment<accumulator, SIDE, SIDE, SIDE, T>& from, unsigned stride,
                                layout_t layout) {
  if (!leads_warp()) {
    return;
  }
  check_rows(to, stride, true);
  for (int i = 0; i < SIDE; i++) {
    for (int j = 0; j < SIDE; j++) {
      to[i * stride + j] = layout == mem_row_major ? from.values[i][j] : from.values[j][i];
    }
  }
}

template <class Totals, class A, class B>
UNTRACED void mma_sync(Totals& to, const A& a, const B& b, const Totals& before) {
  if (!leads_warp()) {
    return;
  }
  to = before;
  for (int i = 0; i < SIDE; i++) {
    for (int k = 0; k < SIDE; k++) {
      for (int j = 0; j < SIDE; j++) {
        to.values[i][j] += a.values[i][k] * b.values[k][j];
      }
    }
  }
}

}  // namespace nvcuda::wmma
