// Latent attention: folding its up-projections into queries and outputs, and reading its keys as values.
#pragma once

#include "formats.h"
#include "linear.h"

namespace litcache {

// A linear layer for each head. `out` and `x` have a row for each token and head, and the weights are stacked by rows.
struct LinearPerHead {
  Matrix out, x, weight, bias;
  Int heads;

  Plan plan() const { return {heads * of_head(0).tasks(), Linear::kScratch}; }

  void run(Int task, float* scratch) const {
    const Int each = of_head(0).tasks();
    of_head(task / each).run(task % each, scratch);
  }

 private:
  Linear of_head(Int head) const {
    // One head's rows are `heads` apart.
    const auto rows_of = [&](const Matrix& all) {
      return Matrix{all.row(head), all.rows / heads, all.cols, all.stride * heads, all.dtype};
    };
    const Matrix own_weight = weight.row_range(head * out.cols, out.cols);
    const Matrix own_bias = bias ? bias.row_range(head, 1) : bias;
    return {rows_of(out), rows_of(x), own_weight, own_bias};
  }
};

// out = [rotary | rest].
// If `interleaved`, adjacent pairs of `rotary` become half-split ones, which is what `Rope` turns.
struct JoinRotary {
  Matrix out, rotary, rest;
  Int interleaved;

  void row(Int r, float*) const {
    const Int half = rotary.cols / 2;
    const float* in = rotary.row(r);
    float* joined = out.row(r);
    if (interleaved) {
      for (Int i = 0; i < half; ++i) {
        joined[i] = in[2 * i];
        joined[half + i] = in[2 * i + 1];
      }
    } else {
      std::copy_n(in, rotary.cols, joined);
    }
    std::copy_n(rest.row(r), rest.cols, joined + rotary.cols);
  }
};

// Decodes `count` tiled keys, a whole number of tiles, into float rows as values are laid out.
//
// A latent cache stores each entry once, as a key. Keys lie in tiles of [dimension][place], which suits scoring, but
// the weighted sum of values reads [place][dimension]. So this transposes them, kLanes by kLanes at a time.
__attribute__((noinline)) inline void untile_keys(const Entries& keys, Int count, float* out) {
  const Codec& codec = keys.codec;
  for (Int place = 0; place < count; place += kLanes) {
    keys.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      constexpr bool kQuantized = sizeof(type) == 1;  // int8 and int4 codes come in bytes, and every float is wider
      const Int tile = place / kKeyTile;
      const Int start = (tile * codec.width() + element) * kKeyTile + place % kKeyTile;
      const auto* data = reinterpret_cast<decltype(type)*>(keys.data) + start;
      const Vec scale = kQuantized ? load(keys.scale_at(group, place)) : Vec{};
      const Vec offset = kQuantized ? load(keys.scale_at(codec.groups + group, place)) : Vec{};
      for_vectors(size, [&](Int dim, auto lanes) __attribute__((always_inline)) {
        Vec block[kLanes];
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const Vec stored = i < lanes ? load(data + (dim + i) * kKeyTile) : Vec{};
          block[i] = kQuantized ? stored * scale + offset : stored;
        }
        transpose(block);
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) store(out + (place + i) * codec.size + first + dim, block[i], lanes);
      });
    });
  }
}

}  // namespace litcache
