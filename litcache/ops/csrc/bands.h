// The two products of attention for one token with a few query heads, over a long run of keys or values.
//
// They are bound by memory, so they read the run as a few bands at once, or as one stream: see streams.h. To "score"
// is to multiply queries by keys, and to "gather" is to add up the weighted values. A row is one query head.
#pragma once

#include "formats.h"
#include "streams.h"

namespace litcache {

// They take up to kBandRows rows and kLongestRun entries. A run is a multiple of kRunStep, so that its keys split
// into one, two or three bands of whole tiles.
constexpr Int kBandRows = 4, kLongestRun = 1536, kRunStep = 96;

// How a run of entries is read. Each turn takes `Bands` pieces of `Piece` entries: one from each band or, where the
// processor prefers one stream, pieces that follow each other.
template <int Bands, int Piece>
struct Walk {
  Int turns, step, spacing;  // a turn begins `step` entries after the last, and its pieces are `spacing` apart
  Int lead;                  // how many bytes ahead it prefetches

  explicit Walk(Int count) : turns(count / (Bands * Piece)) {
    step = prefers_one_stream() ? Bands * Piece : Piece;
    spacing = prefers_one_stream() ? Piece : count / Bands;
    lead = prefers_one_stream() ? kStreamLead : 512;
  }
};

// Multiplies the queries by one group of `size` dimensions of `count` keys. A whole key has `width` elements.
// It hands each vector of products to take(row, first entry, products).
template <int Rows, class T, class Take>
__attribute__((noinline)) void score_bands(const float* queries, Int query_stride, const T* keys, Int width, Int size,
                                           Int count, Take take) {
  constexpr int kVectors = kKeyTile / kLanes;
  constexpr int kBands = std::clamp((kRegisters - 4) / (Rows * kVectors), 1, 3);  // as many as fit in registers
  constexpr Int kPerLine = 64 / (kKeyTile * sizeof(T));                           // a tile's dimensions in a cache line
  const Walk<kBands, kKeyTile> walk(count);
  for (Int turn = 0, p = 0; turn < walk.turns; ++turn, p += walk.step) {
    Vec sums[Rows][kBands * kVectors] = {};
    for (Int d = 0; d < size; ++d) {
      Vec query[Rows];
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) query[r] = splat(queries[r * query_stride + d]);
      LITCACHE_UNROLL
      for (int c = 0; c < kBands * kVectors; ++c) {
        const T* at = keys + (c / kVectors * walk.spacing + p) * width + d * kKeyTile + c % kVectors * kLanes;
        if (c % kVectors == 0 && d % kPerLine == 0) prefetch<1>(uintptr_t(at) + walk.lead);
        const Vec key = load(at);
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) sums[r][c] += query[r] * key;
      }
    }
    LITCACHE_UNROLL
    for (int i = 0; i < Rows * kBands * kVectors; ++i) {
      const int r = i / (kBands * kVectors), c = i % (kBands * kVectors);
      take(r, c / kVectors * walk.spacing + p + c % kVectors * kLanes, sums[r][c]);
    }
  }
}

// As `gather_bands`, but in one stream. The sums of a strip of dimensions, `Vectors` vectors wide, stay in registers.
template <int Rows, int Vectors, class T>
LITCACHE_INLINE void gather_stream(float* sums, Int sum_stride, const float* weights, const T* values, Int width,
                                   Int size, Int count) {
  constexpr Int kAtOnce = 32;  // entries, which stay in the L1 cache for all strips
  static_assert(kRunStep % kAtOnce == 0);
  for (Int first = 0; first < count; first += kAtOnce) {
    for (Int d = 0; d < size; d += Vectors * kLanes) {
      updating<Rows, Vectors>(sums + d, sum_stride, [&](auto& totals) __attribute__((always_inline)) {
        for (Int p = first; p < first + kAtOnce; ++p) {
          const T* strip = values + p * width + d;
          prefetch<Vectors * kLanes * sizeof(T)>(uintptr_t(strip) + kStreamLead);
          Vec weight[Rows];
          LITCACHE_UNROLL
          for (int r = 0; r < Rows; ++r) weight[r] = splat(weights[r * kLongestRun + p]);
          LITCACHE_UNROLL
          for (int v = 0; v < Vectors; ++v) {
            const Vec value = load(strip + v * kLanes);
            LITCACHE_UNROLL
            for (int r = 0; r < Rows; ++r) totals[r][v] += weight[r] * value;
          }
        }
      });
    }
  }
}

// Adds one group of dimensions of `count` weighted values to `sums`. A row of `weights` is kLongestRun wide.
template <int Rows, class T>
__attribute__((noinline)) void gather_bands(float* sums, Int sum_stride, const float* weights, const T* values,
                                            Int width, Int size, Int count) {
  constexpr bool kHasNibbles = std::is_same_v<T, Code<0, 15>> || std::is_same_v<T, Code<4, 15>>;
  constexpr int kVectors = kHasNibbles ? 2 : 4;  // of a strip; 4-bit codes come in smaller groups
  if (kRegisters == 32 && prefers_one_stream() && size % (kVectors * kLanes) == 0) {
    return gather_stream<Rows, kVectors>(sums, sum_stride, weights, values, width, size, count);
  }
  constexpr int kBands = Rows <= 3 || kRegisters == 32 ? 4 : 2;  // as many as have their weights in registers
  const Walk<kBands, 1> walk(count);
  for (Int turn = 0, p = 0; turn < walk.turns; ++turn, p += walk.step) {
    Vec weight[Rows][kBands];
    LITCACHE_UNROLL
    for (int b = 0; b < kBands; ++b) {
      for (Int d = 0; d < size; d += 64 / sizeof(T)) {
        prefetch<1>(uintptr_t(values + (b * walk.spacing + p) * width + d) + walk.lead);
      }
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) weight[r][b] = splat(weights[r * kLongestRun + b * walk.spacing + p]);
    }
    for_vectors(size, [&](Int d, auto n) __attribute__((always_inline)) {
      Vec sum[Rows];
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) sum[r] = load(sums + r * sum_stride + d, n);
      LITCACHE_UNROLL
      for (int b = 0; b < kBands; ++b) {
        const Vec value = load(values + (b * walk.spacing + p) * width + d, n);
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) sum[r] += weight[r][b] * value;
      }
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) store(sums + r * sum_stride + d, sum[r], n);
    });
  }
}

// Prefetches the scales and the offsets of `count` entries. Floats have none.
inline void prefetch_scales(const Entries& entries, Int count) {
  constexpr Int kPerLine = 64 / sizeof(F16);
  for (Int i = 0; i < count * 2 * entries.codec.groups; i += kPerLine) __builtin_prefetch(entries.scales + i, 0, 2);
}

// Writes the scores of `Rows` queries, in rows that are kLongestRun wide.
// Quantised keys are not decoded: their scales and offsets are applied to the products, of which there are fewer.
template <int Rows>
void score_run(float* scores, const float* queries, const Entries& keys, Int count) {
  const Int head_size = keys.codec.size, groups = keys.codec.groups;
  prefetch_scales(keys, count);
  keys.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
    constexpr bool kCoded = sizeof(type) == 1;
    [[maybe_unused]] float query_sums[Rows];
    if constexpr (kCoded) {
      for (int r = 0; r < Rows; ++r) query_sums[r] = sum_of(queries + r * head_size + first, size);
    }
    const auto* data = reinterpret_cast<decltype(type)*>(keys.data) + element * kKeyTile;
    score_bands<Rows>(queries + first, head_size, data, keys.codec.width(), size, count, [&](int r, Int p, Vec score) {
      float* out = scores + r * kLongestRun + p;
      if constexpr (kCoded) {
        score = score * load(keys.scale_at(group, p)) + query_sums[r] * load(keys.scale_at(groups + group, p));
        if (group > 0) score += load(out);
      }
      store(out, score);
    });
  });
}

// Adds the weighted values to `sums`. `scaled` has room for another copy of the weights.
template <int Rows>
void gather_run(float* sums, const float* weights, float* scaled, const Entries& values, Int count) {
  const Int head_size = values.codec.size, groups = values.codec.groups;
  values.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
    constexpr bool kCoded = sizeof(type) == 1;
    if constexpr (kCoded) {
      for (int r = 0; r < Rows; ++r) {
        Vec offsets{};
        for (Int p = 0, at = r * kLongestRun; p < count; p += kLanes, at += kLanes) {
          store(scaled + at, load(weights + at) * load(values.scale_at(group, p)));
          offsets += load(weights + at) * load(values.scale_at(groups + group, p));
        }
        float *out = sums + r * head_size + first, offset = sum_lanes(offsets);
        for_vectors(size, [&](Int i, auto n) { store(out + i, load(out + i, n) + offset, n); });
      }
    }
    const auto* data = reinterpret_cast<decltype(type)*>(values.data) + element;
    gather_bands<Rows>(sums + first, head_size, kCoded ? scaled : weights, data, values.codec.width(), size, count);
  });
}

}  // namespace litcache
