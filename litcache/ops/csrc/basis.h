// Keys and queries into the basis that a layer's keys are quantised in.
#pragma once

#include "tile.h"

namespace litcache {

// out = (x - centres) @ matrices, for each head. The matrices are square and stacked by rows, and adjacent heads share
// one if there are fewer of them. The centres are optional, with one row for each matrix.
struct TransformHeads {
  Matrix out, x, matrices, centres;

  static constexpr Int kRows = 8 * kTileRows;

  Int size() const { return matrices.cols; }
  Int heads() const { return x.cols / size(); }
  Plan plan() const { return {ceil_div(out.rows, kRows) * heads(), kTileRows * size()}; }

  void run(Int task, float* centred) const {
    const Int head = task % heads(), begin = task / heads() * kRows, end = std::min(out.rows, begin + kRows);
    const Int shared = head / (x.cols / matrices.rows), first = head * size();
    for (Int m = begin; m < end; m += kTileRows) {
      const Int rows = std::min<Int>(kTileRows, end - m);
      for (Int r = 0; r < rows; ++r) {
        std::copy_n(x.row(m + r) + first, size(), centred + r * size());
        if (centres) add_scaled(centres.row(shared), -1.f, size(), centred + r * size());
      }
      multiply_rows(centred, rows, matrices.row(shared * size()), out.row(m) + first);
    }
  }

  void multiply_rows(const float* centred, Int rows, const float* matrix, float* y) const {
    const Int whole = size() / kLanes * kLanes;
    Prefetcher idle(matrix, 0, 0);
    const Product product{y, out.stride, centred, size(), matrices.stride, size(), false};
    multiply(product, rows, whole / kLanes, [=](Int i) { return matrix + i * kLanes; }, idle);
    for (Int r = 0; whole < size() && r < rows; ++r) {
      float* rest = y + r * out.stride + whole;
      std::fill_n(rest, size() - whole, 0.f);
      for (Int k = 0; k < size(); ++k) {
        add_scaled(matrix + k * matrices.stride + whole, centred[r * size() + k], size() - whole, rest);
      }
    }
  }
};

}  // namespace litcache
