// Operators that treat each row alone: lookup, sums, activations, norms and RoPE.
#pragma once

#include "vec.h"

namespace litcache {

// Turns an operator with `out` and `row(index, scratch)` into a kernel with `Buffers` rows of scratch.
template <class Operator, int Buffers = 0>
struct EachRow {
  Operator op;

  Plan plan() const { return {RowTasks(op.out).count(), Buffers * op.out.cols}; }

  void run(Int task, float* scratch) const {
    const RowTasks tasks(op.out);
    for (Int row = tasks.begin(task); row < tasks.end(task); ++row) op.row(row, scratch);
  }
};

struct Lookup {
  Matrix out, table, indices;

  void row(Int r, float*) const {
    // Indices change between replays, after Python has checked this call.
    const Int index = indices.row<Int>(0)[r];
    if (index < 0 || index >= table.rows) return std::fill(out.row(r), out.row(r) + out.cols, NAN);
    widen(table, index, 0, out.cols, out.row(r));
  }
};

struct Add {
  Matrix out, a, b;

  void row(Int r, float*) const {
    const float *left = a.row(r), *right = b.row(r);
    float* y = out.row(r);
    for_vectors(out.cols, [&](Int i, auto n) { store(y + i, load(left + i, n) + load(right + i, n), n); });
  }
};

// x * Phi(x), with erfc from formula 7.1.26 of Abramowitz and Stegun (error below 1.5e-7).
LITCACHE_INLINE Vec gelu(Vec x) {
  const Vec z = max(x, -x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  const Vec series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Vec tail = 0.5f * series * exp(-z * z);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// out = factor * function(x) * times. `times` is optional; x may be a single column.
struct Activate {
  enum class Function : Int { identity, sigmoid, silu, gelu, gelu_tanh, relu2 };

  Matrix out, x, times;
  Function function;
  double factor;

  void row(Int r, float*) const {
    switch (function) {
      case Function::identity: return apply(r, [](Vec z) { return z; });
      case Function::sigmoid: return apply(r, [](Vec z) { return sigmoid(z); });
      case Function::silu: return apply(r, [](Vec z) { return z * sigmoid(z); });
      case Function::gelu: return apply(r, [](Vec z) { return gelu(z); });
      case Function::gelu_tanh:  // (1 + tanh(y)) / 2 is sigmoid(2y)
        return apply(r, [](Vec z) { return z * sigmoid(1.59576912f * (z + 0.044715f * z * z * z)); });
      case Function::relu2: return apply(r, [](Vec z) { return z < 0.f ? Vec{} : z * z; });
    }
  }

 private:
  template <class F>
  void apply(Int r, F f) const {
    const float *in = x.row(r), *other = times ? times.row(r) : nullptr, constant = factor;
    const bool broadcast = x.cols == 1;
    float* y = out.row(r);
    for_vectors(out.cols, [&](Int i, auto n) {
      const Vec value = f(broadcast ? splat(*in) : load(in + i, n)) * constant;
      store(y + i, other ? value * load(other + i, n) : value, n);
    });
  }
};

struct SoftCap {
  Matrix out, x;
  double cap;

  void row(Int r, float*) const {
    const float* in = x.row(r);
    float* y = out.row(r);
    for_vectors(out.cols, [&](Int i, auto n) { store(y + i, soft_cap(load(in + i, n), cap), n); });
  }
};

// RMSNorm, or LayerNorm if `centered`, over each group of weight.cols columns; multiplies by offset + weight.
struct Norm {
  Matrix out, x, weight, bias;
  Int centered;
  double eps, offset;

  void row(Int r, float* scratch) const {
    const Int size = weight.cols;
    const float shift = offset;
    float *gains = scratch, *biases = scratch + size;
    widen(weight, 0, 0, size, gains);
    if (bias) widen(bias, 0, 0, size, biases);
    for (Int first = 0; first < out.cols; first += size) {
      const float* in = x.row(r) + first;
      float* y = out.row(r) + first;
      if (centered) {
        Vec sum{};
        for_vectors(size, [&](Int i, auto n) { sum += load(in + i, n); });
        const float mean = sum_lanes(sum) / size;
        for_vectors(size, [&](Int i, auto n) { store(y + i, load(in + i, n) - mean, n); });
        in = y;
      }
      const float inverse = 1 / std::sqrt(dot(in, in, size) / size + float(eps));
      for_vectors(size,
                  [&](Int i, auto n) { store(y + i, load(in + i, n) * inverse * (load(gains + i, n) + shift), n); });
      if (bias) add_scaled(biases, 1.f, size, y);
    }
  }
};

// The orthonormal Walsh-Hadamard transform of each block of `size` columns, a power of two.
struct Hadamard {
  Matrix out, x;
  Int size;

  void row(Int r, float*) const {
    const float *in = x.row(r), factor = 1 / std::sqrt(float(size));
    float* y = out.row(r);
    for_vectors(out.cols, [&](Int i, auto n) { store(y + i, within_vector<1>(load(in + i, n) * factor), n); });
    for (Int step = kLanes; step < size; step *= 2) {
      for (Int i = 0; i < out.cols; i += kLanes) {
        if (i & step) continue;
        const Vec a = load(y + i), b = load(y + i + step);
        store(y + i, a + b);
        store(y + i + step, a - b);
      }
    }
  }

 private:
  template <int Step>
  LITCACHE_INLINE Vec within_vector(Vec v) const {
    if (Step >= size) return v;
    const Vec a = interleave<Step, false>(v, v), b = interleave<Step, true>(v, v);
    v = interleave<Step, false>(a + b, a - b);
    if constexpr (2 * Step < kLanes) return within_vector<2 * Step>(v);
    return v;
  }
};

// [cos | sin] of each position times a row of `frequencies`: the second if the token's sequence is long.
struct Rotation {
  Matrix out, positions, is_long, frequencies;
  double amplitude;

  void row(Int r, float*) const {
    const float position = positions.row<Int>(0)[r], *rates = frequencies.row(is_long.row<Int>(0)[r] != 0);
    for (Int i = 0; i < frequencies.cols; ++i) {
      const float angle = position * rates[i];
      out.row(r)[i] = std::cos(angle) * amplitude, out.row(r)[frequencies.cols + i] = std::sin(angle) * amplitude;
    }
  }
};

// Multiplies each row by 1 + rate * log(1 + the number of whole intervals before its position).
struct ScaleByPosition {
  Matrix out, x, positions;
  double rate;
  Int interval;

  void row(Int r, float*) const {
    const double intervals = positions.row<Int>(0)[r] / interval;
    scale(x.row(r), float(1 + rate * std::log1p(intervals)), out.cols, out.row(r));
  }
};

// Rotates the first rotation.cols dimensions of each head, in half-split pairs. A row of `rotation` is [cos | sin].
struct Rope {
  Matrix out, x, rotation;
  Int head_size;

  void row(Int r, float*) const {
    const Int half = rotation.cols / 2;
    const float *cosines = rotation.row(r), *sines = cosines + half;
    for (Int first = 0; first < out.cols; first += head_size) {
      const float* in = x.row(r) + first;
      float* y = out.row(r) + first;
      for_vectors(half, [&](Int i, auto n) {
        const Vec a = load(in + i, n), b = load(in + half + i, n), c = load(cosines + i, n), s = load(sines + i, n);
        store(y + i, a * c - b * s, n);
        store(y + half + i, b * c + a * s, n);
      });
      std::copy(in + 2 * half, in + head_size, y + 2 * half);
    }
  }
};

}  // namespace litcache
