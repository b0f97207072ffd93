// What adapters add to a frozen model. Their weights are float32.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace litcache {

// out += x @ weight, in place, for an x of few columns: the second half of a low-rank update.
struct AddProduct {
  Matrix out, x, weight;

  static constexpr Int kRows = 8 * kTileRows;

  Plan plan() const { return {ceil_div(out.rows, kRows)}; }

  void run(Int task, float*) const {
    const Int end = std::min(out.rows, (task + 1) * kRows), whole = out.cols / kLanes * kLanes;
    const float* columns = weight.row(0);
    Prefetcher idle(columns, 0, 0);
    for (Int m = task * kRows; m < end; m += kTileRows) {
      const Int rows = std::min<Int>(kTileRows, end - m);
      const Product product{out.row(m), out.stride, x.row(m), x.stride, weight.stride, x.cols, true};
      multiply(product, rows, whole / kLanes, [=](Int i) { return columns + i * kLanes; }, idle);
      for (Int r = m; whole < out.cols && r < m + rows; ++r) {
        for (Int k = 0; k < x.cols; ++k) add_scaled(weight.row(k) + whole, x.row(r)[k], out.cols - whole, out.row(r) + whole);
      }
    }
  }
};

// out = gains * (x + shifts), by column. The shifts are optional.
struct Affine {
  Matrix out, x, gains, shifts;

  void row(Int r, float*) const {
    for_vectors(out.cols, [&](Int i, auto n) {
      const Vec in = load(x.row(r) + i, n);
      store(out.row(r) + i, load(gains.row(0) + i, n) * (shifts ? in + load(shifts.row(0) + i, n) : in), n);
    });
  }
};

// Unmasked attention to a few keys that are in no cache. A row of `keys` or `values` is one position's heads.
struct PrefixAttention {
  Matrix out, q, keys, values;
  Int head_size;
  double score_scale;

  Int width() const { return round_up(keys.rows, kLanes); }
  Plan plan() const { return {out.rows, width()}; }

  void run(Int r, float* weights) const {
    for (Int first = 0; first < out.cols; first += head_size) {
      const Int shared = first / head_size / (q.cols / keys.cols) * head_size;
      for (Int p = 0; p < keys.rows; ++p) weights[p] = dot(q.row(r) + first, keys.row(p) + shared, head_size) * score_scale;
      float* y = out.row(r) + first;
      std::fill_n(y, head_size, 0.f);
      Softmax softmax;
      softmax.reweigh(weights, width(), 0, keys.rows, y, head_size);
      for (Int p = 0; p < keys.rows; ++p) add_scaled(values.row(p) + shared, weights[p], head_size, y);
      softmax.finish(y, head_size, y);
    }
  }
};

}  // namespace litcache
