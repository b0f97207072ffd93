// Finds the largest output of a product with lossless weights, given an estimate of every output.
//
// `SetBar` runs first, and then `ComputeContenders`. ops/screening.py has the bound, and makes its operands.
#pragma once

#include "lossless.h"
#include "packed.h"

namespace litcache {

// What both kernels are given. `exact` is the whole product, of which they compute only some panels.
struct Screened {
  LosslessLinear exact;
  Matrix estimates;
  Matrix terms;  // a `Terms` for each row of x

  struct Terms {
    float bar;                   // the output to beat, less the mean row's part in it, which the estimates lack too
    float size, rounding_error;  // |x| and |x - r| in the bound, where r is x as it was rounded for the estimates
  };

  Terms& terms_of(Int r) const { return *reinterpret_cast<Terms*>(terms.row(r)); }
  Int outputs_in(Int panel) const { return std::min(kPanelRows, estimates.cols - panel * kPanelRows); }

  // Computes one panel's exact outputs for row r of x, and returns their place in `exact.out`.
  const float* compute(Int r, Int panel) const {
    constexpr Int kLead = 2048;  // bytes; short, since the next panel is seldom wanted
    LosslessLinear one = exact;
    one.out = exact.out.row_range(r, 1);
    one.x = exact.x.row_range(r, 1);
    one.few_rows(panel, kLead);
    return one.out.row(0) + panel * kPanelRows;
  }
};

// Computes the panel with the largest estimate. Its largest output is the bar that any other must be able to reach.
struct SetBar : Screened {
  Matrix rounded_x, mean;

  Plan plan() const { return {estimates.rows}; }

  void run(Int r, float*) const {
    const Int panel = index_of_largest(estimates.row(r), estimates.cols) / kPanelRows, columns = exact.x.cols;
    const float *outputs = compute(r, panel), *x = exact.x.row(r);
    const float bar = *std::max_element(outputs, outputs + outputs_in(panel)) - dot(x, mean.row(0), columns);
    const auto* groups = reinterpret_cast<const Group<int8_t>*>(rounded_x.row<uint8_t>(r));
    float squares = 0;
    for (Int i = 0; i < columns; ++i) {
      const float change = x[i] - groups[i / kGroup].scale * groups[i / kGroup].codes[i % kGroup];
      squares += change * change;
    }
    terms_of(r) = {bar, std::sqrt(dot(x, x, columns)), std::sqrt(squares)};
  }
};

// Computes each panel with an output that could reach the bar. The outputs of the others are minus infinity.
struct ComputeContenders : Screened {
  Matrix errors, norms;

  static constexpr Int kPanels = 32;  // of a task

  Plan plan() const { return {ceil_div(exact.weight.rows, kPanels)}; }

  void run(Int task, float*) const {
    for (Int panel = task * kPanels; panel < std::min((task + 1) * kPanels, exact.weight.rows); ++panel) {
      for (Int r = 0; r < estimates.rows; ++r) {
        if (could_win(r, panel)) {
          compute(r, panel);
        } else {
          float* out = exact.out.row(r) + panel * kPanelRows;
          for_vectors(outputs_in(panel), [&](Int i, auto n) { store(out + i, splat(-INFINITY), n); });
        }
      }
    }
  }

 private:
  // Whether the bound on any of the panel's outputs reaches the bar. NaN counts as doing so, so that it is not hidden.
  bool could_win(Int r, Int panel) const {
    const Terms terms = terms_of(r);
    Vec open{};
    for_vectors(outputs_in(panel), [&](Int i, auto n) {
      const Int at = panel * kPanelRows + i;
      const Vec most = load(estimates.row(r) + at, n) + load(errors.row(0) + at, n) * terms.size +
                       load(norms.row(0) + at, n) * terms.rounding_error;
      open = most < terms.bar ? open : splat(1);
    });
    return max_lanes(open) > 0;
  }
};

}  // namespace litcache
