// out = x @ weight.T + bias. Weights stay as the checkpoint has them: row-major, at their own width.
#pragma once

#include "streams.h"
#include "tile.h"

namespace litcache {

// The number of rows in x chooses the method: `one_pass` up to kOnePass, `several_passes` up to kFewRows, and
// `blocked` beyond. A column of `out` is a row of `weight`, and a task takes some of them.
struct Linear {
  Matrix out, x, weight, bias;

  static constexpr Int kFewRows = 16;  // up to here, repacking the weights costs more than it saves
  // The columns that a tile multiplies at once.
  static constexpr Int kTileWidth = tile_vectors(kTileRows) * kLanes;
  static constexpr Int kColumns = 64, kDepth = 768;  // a packed block fits in half of a 512 KiB L2 cache
  static constexpr Int kPrefetchBytes = 2048;
  static constexpr Int kScratch = kColumns * kDepth + kTileRows * kColumns;

  // A task of `one_pass` has kLeastColumns columns, and no task has fewer.
  static constexpr Int kOnePass = 3, kLeastColumns = 24;

  static constexpr int bands_for(Int inputs) { return kRegisters == 32 || inputs <= 2 ? 4 : 3; }
  static Int weight_rows(Int outputs) { return outputs; }
  Int columns_per_task() const { return x.rows <= kOnePass ? kLeastColumns : x.rows <= kFewRows ? 48 : kColumns; }
  Int tasks() const { return ceil_div(out.cols, columns_per_task()); }
  Plan plan() const {
    const Int bands = x.rows <= kOnePass ? bands_for(x.rows) : 1;
    return {tasks(), kScratch, weight.data, weight.rows / bands * weight.row_bytes()};
  }

  void run(Int task, float* scratch) const {
    const Int first = task * columns_per_task(), count = std::min(columns_per_task(), out.cols - first);
    with_type(weight.dtype, [&](auto type) {
      using T = decltype(type);
      if (x.rows <= kOnePass) return with_count<kOnePass>(x.rows, [&](auto rows) { one_pass<T, rows>(task); });
      x.rows <= kFewRows ? several_passes<T>(first, count) : blocked<T>(first, count, scratch);
      if (bias) add_bias(out, bias, first, count);
    });
  }

 protected:
  // Dot products of `Weights` weight rows, `spacing` apart, with `Inputs` input rows, widening in registers.
  template <class T, int Weights, int Inputs, class Ahead>
  LITCACHE_INLINE void dots(Int n, Int spacing, Int m, Ahead&& prefetcher) const {
    const T* w = weight.row<T>(n);
    const float* in = x.row(m);
    const Int w_stride = weight.stride * spacing, in_stride = x.stride;
    constexpr int kCount = Inputs * Weights, kInVectors = kCount / kLanes * kLanes;
    Vec sums[kCount] = {};
    auto ahead = prefetcher;
    for_vectors(x.cols, [&](Int k, auto lanes) __attribute__((always_inline)) {
      ahead.template advance<Weights * kLanes * sizeof(T)>();
      Vec wide[Weights];
      LITCACHE_UNROLL
      for (int i = 0; i < Weights; ++i) wide[i] = load(w + i * w_stride + k, lanes);
      LITCACHE_UNROLL
      for (int j = 0; j < Inputs; ++j) {
        Vec input = load(in + j * in_stride + k, lanes);
#if defined(LITCACHE_AVX2)
        asm("" : "+x"(input));  // or GCC loads it again for each product
#endif
        LITCACHE_UNROLL
        for (int i = 0; i < Weights; ++i) sums[j * Weights + i] += wide[i] * input;
      }
    });
    prefetcher = ahead;
    float totals[kCount];
    LITCACHE_UNROLL
    for (int i = 0; i < kInVectors; i += kLanes) store(totals + i, sum_lanes_of_each(sums + i));
    LITCACHE_UNROLL
    for (int i = kInVectors; i < kCount; ++i) totals[i] = sum_lanes(sums[i]);
    LITCACHE_UNROLL
    for (int j = 0; j < Inputs; ++j) {
      float* y = out.row(m + j) + n;
      LITCACHE_UNROLL
      for (int i = 0; i < Weights; ++i) y[i * spacing] = totals[j * Weights + i];
    }
  }

  // This is bound by memory, which is fastest as a few long streams that the processor prefetches by itself. So the
  // weight's rows are split into a few bands. A task takes some rows from each, and the next task carries on there.
  template <class T, int Inputs>
  void one_pass(Int task) const {
    constexpr int kBands = bands_for(Inputs), kEach = kLeastColumns / kBands;
    const Int spacing = tasks() * kEach, first = task * kEach;
    for (Int n = first; n < first + kEach; ++n) {
      if (n + (kBands - 1) * spacing < out.cols) {
        dots<T, kBands, Inputs>(n, spacing, 0, NoPrefetcher{});
      } else {
        for (Int row = n; row < out.cols; row += spacing) dots<T, 1, Inputs>(row, 0, 0, NoPrefetcher{});
      }
    }
    for (Int n = first; bias && n < out.cols; n += spacing) add_bias(out, bias, n, std::min<Int>(kEach, out.cols - n));
  }

  // Multiplies a few rows of weights by a few rows of x in each pass. Only the first pass over those weights reads
  // them from memory, so the prefetch of the next ones is spread over all the passes.
  template <class T>
  void several_passes(Int first, Int count) const {
    constexpr int kWeights = kRegisters == 32 ? 4 : 3, kInputs = 4;
    const Int passes = ceil_div(x.rows, kInputs), row_bytes = weight.stride * sizeof(T);
    const Int step = ceil_div(kWeights * kLanes * sizeof(T), passes);
    const Int lead = prefers_one_stream() ? kStreamLead : kPrefetchBytes;
    for (Int n = first; n < first + count;) {
      const bool whole = n + kWeights <= first + count;
      Prefetcher ahead(weight.row<T>(n), kWeights * row_bytes + lead, step);
      for (Int m = 0; m < x.rows; m += kInputs) {
        with_count<kInputs>(x.rows - m, [&](auto inputs) {
          constexpr int kCount = decltype(inputs)::value;
          whole ? dots<T, kWeights, kCount>(n, 1, m, ahead) : dots<T, 1, kCount>(n, 1, m, ahead);
        });
      }
      n += whole ? kWeights : 1;
    }
  }

  // Widens and transposes a block of weights into strips of [kDepth][kTileWidth]. Missing columns become zero.
  template <class T>
  void pack(Int first, Int count, Int start, Int depth, float* packed) const {
    for (Int n = 0; n < count; n += kLanes) {
      float* strip = packed + n / kTileWidth * kDepth * kTileWidth + n % kTileWidth;
      for_vectors(depth, [&](Int k, auto lanes) {
        Vec block[kLanes];
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          block[i] = n + i < count ? load(weight.row<T>(first + n + i) + start + k, lanes) : Vec{};
        }
        transpose(block);
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) store(strip + (k + i) * kTileWidth, block[i]);
      });
    }
  }

  // Many rows of x are bound by arithmetic, so each block of weights is packed once and used for all of them.
  template <class T>
  void blocked(Int first, Int count, float* packed) const {
    const Int block_depth = round_up(ceil_div(x.cols, ceil_div(x.cols, kDepth)), kLanes);
    const Int turns = ceil_div(x.rows, kTileRows) * (kColumns / kTileWidth);
    Prefetcher ahead(weight.row<T>(first), count * weight.stride * sizeof(T), ceil_div(kColumns * sizeof(T), turns));
    for (Int k = 0; k < x.cols; k += block_depth) {
      const Int depth = std::min(block_depth, x.cols - k);
      pack<T>(first, count, k, depth, packed);
      multiply_packed(first, count, k, depth, packed, ahead);
    }
  }

  // Multiplies all rows of x, from column k on, by a packed block. Every block after the first adds to `out`.
  __attribute__((noinline)) void multiply_packed(Int first, Int count, Int k, Int depth, float* packed,
                                                 Prefetcher& ahead) const {
    const auto locate = [=](Int i) -> const float* {
      return packed + i * kLanes / kTileWidth * kDepth * kTileWidth + i * kLanes % kTileWidth;
    };
    // Tiles store whole vectors, so a ragged last block goes through a buffer.
    const bool ragged = count % kLanes != 0;
    float* buffer = packed + kColumns * kDepth;
    for (Int m = 0; m < x.rows; m += kTileRows) {
      const Int rows = std::min<Int>(kTileRows, x.rows - m);
      float* sums = ragged ? buffer : out.row(m) + first;
      const Int width = ragged ? kColumns : out.stride;
      const Product product{sums, width, x.row(m) + k, x.stride, kTileWidth, depth, k > 0 && !ragged};
      multiply(product, rows, ceil_div(count, kLanes), locate, ahead);
      for (Int r = 0; ragged && r < rows; ++r) {
        (k > 0 ? add_scaled : scale)(buffer + r * kColumns, 1.f, count, out.row(m + r) + first);
      }
    }
  }
};

}  // namespace litcache
