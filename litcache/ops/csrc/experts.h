// A mixture of experts: sort the tokens by expert, multiply each group by its expert's weights, and mix.
#pragma once

#include "vec.h"

namespace litcache {

// Picks each token's experts and gives every choice a row, with the rows of one expert adjacent.
// `sources` has each row's token; `places` and `shares` each choice's row and weight; `groups` (expert, first row,
// rows) for each expert in use, then empty entries.
struct Route {
  Matrix sources, places, shares, groups, scores;
  Int renormalize;

  Plan plan() const { return {1, 3 * scores.cols}; }

  void run(Int, float* scratch) const {
    const Int experts = scores.cols;
    Int* next_row = reinterpret_cast<Int*>(scratch);
    std::fill_n(next_row, experts, 0);
    for (Int token = 0; token < scores.rows; ++token) choose(token, scratch + 2 * experts, next_row);

    std::fill_n(groups.row<Int>(0), groups.rows * groups.stride, 0);
    for (Int expert = 0, used = 0, row = 0; expert < experts; ++expert) {
      const Int count = std::exchange(next_row[expert], row);
      if (count == 0) continue;
      const Int group[] = {expert, row, count};
      std::copy_n(group, 3, groups.row<Int>(used++));
      row += count;
    }
    for (Int token = 0; token < scores.rows; ++token) {
      for (Int i = 0; i < places.cols; ++i) {
        Int& place = places.row<Int>(token)[i];
        place = next_row[place]++;
        sources.row<Int>(0)[place] = token;
      }
    }
  }

 private:
  // Leaves the chosen experts in `places`, and counts them.
  void choose(Int token, float* odds, Int* counts) const {
    const float *in = scores.row(token), peak = *std::max_element(in, in + scores.cols);
    for_vectors(scores.cols, [&](Int i, auto n) { store(odds + i, exp(load(in + i, n) - peak), n); });
    float all = 0, chosen = 0, *weights = shares.row(token);
    for (Int expert = 0; expert < scores.cols; ++expert) all += odds[expert];
    for (Int i = 0; i < places.cols; ++i) {
      const Int expert = std::max_element(odds, odds + scores.cols) - odds;
      chosen += weights[i] = std::exchange(odds[expert], -1.f);
      places.row<Int>(token)[i] = expert;
      ++counts[expert];
    }
    scale(weights, 1 / (renormalize ? chosen : all), places.cols, weights);
  }
};

// Multiplies each group of rows by its expert's rows of `weight`.
template <class Linear>
struct GroupedLinear {
  Matrix out, x, weight, groups;

  Int blocks() const { return ceil_div(out.cols, Linear::kLeastColumns); }
  Plan plan() const { return {groups.rows * blocks(), Linear::kScratch}; }

  void run(Int task, float* scratch) const {
    const Int* group = groups.row<Int>(task / blocks());
    const Int expert = group[0], row = group[1], count = group[2];
    if (count == 0) return;
    const Int rows = Linear::weight_rows(out.cols);
    const Linear linear{out.row_range(row, count), x.row_range(row, count),
                        weight.row_range(expert * rows, rows), {}};
    if (task % blocks() < linear.tasks()) linear.run(task % blocks(), scratch);
  }
};

struct MixExperts {
  Matrix out, results, places, shares;

  void row(Int r, float*) const {
    std::fill_n(out.row(r), out.cols, 0.f);
    for (Int i = 0; i < places.cols; ++i) {
      add_scaled(results.row(places.row<Int>(r)[i]), shares.row(r)[i], out.cols, out.row(r));
    }
  }
};

}  // namespace litcache
