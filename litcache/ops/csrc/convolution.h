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
  static constexpr Int kLeadTokens = 3;  // rows are too far apart for the processor to prefetch them

  static Int blocks(const Matrix& part) { return ceil_div(part.cols, kChannels); }
  Int blocks() const { return blocks(parts[0]) + blocks(parts[1]) + blocks(parts[2]); }
  Plan plan() const { return {table.rows * blocks(), 2 * weight.rows}; }

  void run(Int task, float* scratch) const {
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
    const float *weights = weight.row(0) + first, *biases = bias ? bias.row(0) + first : nullptr;
    const Int weight_stride = weight.stride;
    auto* inputs = reinterpret_cast<const float**>(scratch);
    for (Int t = 0; t < span.count; ++t) {
      for (Int tap = 0; tap < taps; ++tap) inputs[tap] = input(t + tap + 1 - taps);
      float* y = out.row(span.start + t) + first;
      const Int later = std::min(t + kLeadTokens, span.count - 1);
      const float *later_input = input(later), *later_output = out.row(span.start + later) + first;
      for_vectors(count, [&](Int i, auto n) __attribute__((always_inline)) {
        __builtin_prefetch(later_input + i);
        __builtin_prefetch(later_output + i, 1);
        Vec sum = biases ? load(biases + i, n) : Vec{};
        for (Int tap = 0; tap < taps; ++tap) {
          sum += load(inputs[tap] + i, n) * load(weights + tap * weight_stride + i, n);
        }
        store(y + i, activated ? sum * sigmoid(sum) : sum, n);
      });
    }
    for (Int t = 1 - taps; t < 0; ++t) std::copy_n(input(t + span.count), count, input(t));
  }
};

}  // namespace litcache
