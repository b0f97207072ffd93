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
    const auto rows_of = [&](const Matrix& m) { return Matrix{m.row(head), m.rows / heads, m.cols, m.stride * heads, m.dtype}; };
    return {rows_of(out), rows_of(x), weight.row_range(head * out.cols, out.cols), bias ? bias.row_range(head, 1) : bias};
  }
};

// out = [rotary | rest]. If `interleaved`, adjacent pairs of `rotary` become half-split ones, which is what `Rope` turns.
struct JoinRotary {
  Matrix out, rotary, rest;
  Int interleaved;

  void row(Int r, float*) const {
    const Int half = rotary.cols / 2;
    const float* in = rotary.row(r);
    float* y = out.row(r);
    if (interleaved) {
      for (Int i = 0; i < half; ++i) y[i] = in[2 * i], y[half + i] = in[2 * i + 1];
    } else {
      std::copy_n(in, rotary.cols, y);
    }
    std::copy_n(rest.row(r), rest.cols, y + rotary.cols);
  }
};

// Decodes `count` tiled keys, a whole number of tiles, into float rows as values are laid out.
__attribute__((noinline)) inline void untile_keys(const Entries& keys, Int count, float* out) {
  const Codec& codec = keys.codec;
  for (Int p = 0; p < count; p += kLanes) {
    keys.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      constexpr bool kCoded = sizeof(type) == 1;
      const Int start = (p / kKeyTile * codec.width() + element) * kKeyTile + p % kKeyTile;
      const auto* data = reinterpret_cast<decltype(type)*>(keys.data) + start;
      const Vec step = kCoded ? load(keys.scale_at(group, p)) : Vec{};
      const Vec offset = kCoded ? load(keys.scale_at(codec.groups + group, p)) : Vec{};
      for_vectors(size, [&](Int d, auto n) __attribute__((always_inline)) {
        Vec block[kLanes];
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) {
          const Vec stored = i < n ? load(data + (d + i) * kKeyTile) : Vec{};
          block[i] = kCoded ? stored * step + offset : stored;
        }
        transpose(block);
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) store(out + (p + i) * codec.size + first + d, block[i], n);
      });
    });
  }
}

}  // namespace litcache
