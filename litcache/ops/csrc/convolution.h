// The short convolution in front of a recurrent layer. Its state is float32 and updated in place.
#pragma once

#include "table.h"
#include "vec.h"

namespace litcache {

// Depthwise causal convolution, then SiLU if `activated`, of up to three parts side by side. The state is the last
// (taps - 1) inputs: [taps - 1][channel]. The weight is float32 [taps][channel], and the bias is optional.
struct Convolution {
  Matrix out, parts[3], weight, bias, table;
  Int slot, activated;

  static constexpr Int kChannels = 512;

  static Int blocks(const Matrix& part) { return ceil_div(part.cols, kChannels); }
  Int blocks() const { return blocks(parts[0]) + blocks(parts[1]) + blocks(parts[2]); }
  Plan plan() const { return {table.rows * blocks()}; }

  void run(Int task, float*) const {
    const Span& span = span_at(table, task / blocks());
    const Matrix* x = parts;
    Int block = task % blocks(), first = 0;
    for (; block >= blocks(*x); ++x) block -= blocks(*x), first += x->cols;
    const Int column = block * kChannels, count = std::min(kChannels, x->cols - column), taps = weight.rows;
    first += column;
    float* state = static_cast<float*>(span.states[slot].first.data) + first;
    const auto input = [&](Int t) {
      return t < 0 ? state + (t + taps - 1) * out.cols : x->row(span.start + t) + column;
    };
    for (Int t = 0; t < span.count; ++t) {
      float* y = out.row(span.start + t) + first;
      bias ? std::copy_n(bias.row(0) + first, count, y) : std::fill_n(y, count, 0.f);
      for (Int tap = 0; tap < taps; ++tap) {
        const float *in = input(t + tap + 1 - taps), *w = weight.row(tap) + first;
        for_vectors(count, [&](Int i, auto n) { store(y + i, load(y + i, n) + load(in + i, n) * load(w + i, n), n); });
      }
      if (!activated) continue;
      for_vectors(count, [&](Int i, auto n) { store(y + i, load(y + i, n) * sigmoid(load(y + i, n)), n); });
    }
    for (Int t = 1 - taps; t < 0; ++t) std::copy_n(input(t + span.count), count, input(t));
  }
};

}  // namespace litcache
