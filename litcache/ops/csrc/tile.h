// The register-blocked product that prefill and both halves of attention share.
#pragma once

#include "vec.h"

namespace litcache {

constexpr int kTileRows = 6;
constexpr int tile_vectors(int rows) { return kRegisters == 32 || rows <= 3 ? 4 : 2; }

// Walks through memory that is needed next, a little on each turn of a compute loop. The addresses may lie past
// the end of a buffer, which a prefetch allows and pointer arithmetic does not: hence integers.
struct Prefetcher {
  uintptr_t address;
  Int step;

  Prefetcher(const void* base, Int offset, Int bytes_per_turn)
      : address(reinterpret_cast<uintptr_t>(base) + offset), step(bytes_per_turn) {}

  template <int MaxStep>
  LITCACHE_INLINE void advance() {
    LITCACHE_UNROLL
    for (int line = 0; line < MaxStep; line += 64) __builtin_prefetch(reinterpret_cast<void*>(address + line), 0, 2);
    address += step;
  }

  // The same, if no small bound on the step is known.
  LITCACHE_INLINE void advance() {
    for (Int line = 0; line < step; line += 64) __builtin_prefetch(reinterpret_cast<void*>(address + line), 0, 2);
    address += step;
  }
};

constexpr Int kStreamLead = 12288;  // bytes: how far ahead one stream is prefetched

template <Int Bytes>
LITCACHE_INLINE void prefetch(uintptr_t address) {
  LITCACHE_UNROLL
  for (Int line = 0; line < Bytes; line += 64) __builtin_prefetch(reinterpret_cast<void*>(address + line));
}

struct NoPrefetcher {
  template <int MaxStep>
  void advance() {}
};

// Loads [Rows][Vectors] vectors of sums into registers, lets body update them, and stores them again. Their rows are
// `width` floats apart.
template <int Rows, int Vectors, class Body>
LITCACHE_INLINE void updating(float* sums, Int width, Body body) {
  const auto place = [=](int i) { return sums + i / Vectors * width + i % Vectors * kLanes; };
  Vec totals[Rows][Vectors];
  LITCACHE_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) totals[i / Vectors][i % Vectors] = load(place(i));
  body(totals);
  LITCACHE_UNROLL
  for (int i = 0; i < Rows * Vectors; ++i) store(place(i), totals[i / Vectors][i % Vectors]);
}

// out[r][c] (+)= sum over k of a[r][k] * b[k][c], where b is read in vectors of adjacent columns.
struct Product {
  float* out;
  Int out_stride;
  const float* a;
  Int a_stride, b_stride, depth;
  bool accumulate;
};

template <int Rows, int Vectors, class Locate>
LITCACHE_INLINE void multiply_tile(const Product& p, Int first, Locate locate, Prefetcher& prefetcher) {
  decltype(locate(0)) b[Vectors];
  Vec sums[Rows][Vectors];
  float* const out = p.out + first * kLanes;
  LITCACHE_UNROLL
  for (int c = 0; c < Vectors; ++c) {
    b[c] = locate(first + c);
    LITCACHE_UNROLL
    for (int r = 0; r < Rows; ++r) sums[r][c] = p.accumulate ? load(out + r * p.out_stride + c * kLanes) : Vec{};
  }
  Prefetcher ahead = prefetcher;
  _Pragma("GCC unroll 2")
  for (Int k = 0; k < p.depth; ++k) {
    ahead.advance<Vectors * kLanes * sizeof(*b[0])>();
    // The shorter side is held in registers, and the other passes through one.
    const auto column = [&](int c) __attribute__((always_inline)) { return load(b[c] + k * p.b_stride); };
    const auto factor = [&](int r) __attribute__((always_inline)) { return splat(p.a[r * p.a_stride + k]); };
    constexpr bool kHoldsRows = Rows < Vectors;
    constexpr int kHeld = std::min(Rows, Vectors), kPassing = std::max(Rows, Vectors);
    Vec held[kHeld];
    LITCACHE_UNROLL
    for (int i = 0; i < kHeld; ++i) held[i] = kHoldsRows ? factor(i) : column(i);
    LITCACHE_UNROLL
    for (int j = 0; j < kPassing; ++j) {
      const Vec passing = kHoldsRows ? column(j) : factor(j);
      LITCACHE_UNROLL
      for (int i = 0; i < kHeld; ++i) (kHoldsRows ? sums[i][j] : sums[j][i]) += held[i] * passing;
    }
  }
  prefetcher = ahead;
  LITCACHE_UNROLL
  for (int r = 0; r < Rows; ++r) {
    LITCACHE_UNROLL
    for (int c = 0; c < Vectors; ++c) store(out + r * p.out_stride + c * kLanes, sums[r][c]);
  }
}

// Up to kTileRows rows by `vectors` vectors of columns; locate(i) is the address of vector i in b's first row.
template <class Locate>
LITCACHE_INLINE void multiply(const Product p, Int rows, Int vectors, Locate locate, Prefetcher& prefetcher) {
  with_count<kTileRows>(rows, [&](auto count) __attribute__((always_inline)) {
    constexpr int kRows = decltype(count)::value, kVectors = tile_vectors(kRows);
    Int i = 0;
    for (; i + kVectors <= vectors; i += kVectors) multiply_tile<kRows, kVectors>(p, i, locate, prefetcher);
    for (; i < vectors; ++i) multiply_tile<kRows, 1>(p, i, locate, prefetcher);
  });
}

}  // namespace litcache
