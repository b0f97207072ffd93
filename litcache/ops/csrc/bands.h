// The two products of attention for one token with a few query heads, over a long run of float keys or values.
//
// They are bound by memory, so they read the run as a few bands at once, as `Linear` reads its weights.
#pragma once

#include "formats.h"

namespace litcache {

constexpr Int kBandRows = 4, kLongestRun = 1536, kRunStep = 96;  // a run splits into bands of whole tiles

// A row of `scores` or `weights` is kLongestRun wide.
template <int Rows, class T>
__attribute__((noinline)) void score_bands(float* scores, const float* queries, const T* keys, Int size, Int count) {
  constexpr int kVectors = kKeyTile / kLanes, kBands = std::clamp((kRegisters - 4) / (Rows * kVectors), 1, 3);
  const Int band = count / kBands;
  for (Int p = 0; p < band; p += kKeyTile) {
    Vec sums[Rows][kBands * kVectors] = {};
    for (Int d = 0; d < size; ++d) {
      Vec query[Rows];
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) query[r] = splat(queries[r * size + d]);
      LITCACHE_UNROLL
      for (int c = 0; c < kBands * kVectors; ++c) {
        const T* at = keys + (c / kVectors * band + p) * size + d * kKeyTile + c % kVectors * kLanes;
        if (c % kVectors == 0) prefetch_just_ahead(at);
        const Vec key = load(at);
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] += query[r] * key;
      }
    }
    LITCACHE_UNROLL
    for (int i = 0; i < Rows * kBands * kVectors; ++i) {
      const int r = i / (kBands * kVectors), c = i % (kBands * kVectors);
      store(scores + r * kLongestRun + c / kVectors * band + p + c % kVectors * kLanes, sums[r][c]);
    }
  }
}

template <int Rows, class T>
__attribute__((noinline)) void gather_bands(float* sums, const float* weights, const T* values, Int size, Int count) {
  constexpr int kBands = Rows <= 3 || kRegisters == 32 ? 4 : 2;
  const Int band = count / kBands;
  for (Int p = 0; p < band; ++p) {
    Vec weight[Rows][kBands];
    LITCACHE_UNROLL
    for (int b = 0; b < kBands; ++b) {
      for (Int d = 0; d < size; d += 64 / sizeof(T)) prefetch_just_ahead(values + (b * band + p) * size + d);
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) weight[r][b] = splat(weights[r * kLongestRun + b * band + p]);
    }
    for_vectors(size, [&](Int d, auto n) __attribute__((always_inline)) {
      Vec sum[Rows];
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) sum[r] = load(sums + r * size + d, n);
      LITCACHE_UNROLL
      for (int b = 0; b < kBands; ++b) {
        const Vec value = load(values + (b * band + p) * size + d, n);
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) sum[r] += weight[r][b] * value;
      }
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) store(sums + r * size + d, sum[r], n);
    });
  }
}

}  // namespace litcache
