// A mixture of experts: sort the tokens by expert, multiply each group by its expert's weights, and mix.
#pragma once

#include <numeric>

#include "vec.h"

namespace litcache {

// Picks each token's experts and gives every choice a row, with the rows of one expert adjacent.
// `sources` has each row's token; `places` and `shares` each choice's row and weight; `groups` (expert, first row,
// rows) for each expert in use, then empty entries.
struct Route {
  Matrix sources, places, shares, groups, scores;
  Matrix selection_bias, expert_scales;  // these and the rest are as in `Routing` of experts.py
  Int use_sigmoid, expert_groups, top_groups, renormalize;
  double eps, factor;

  Plan plan() const { return {1, 7 * scores.cols}; }

  void run(Int, float* scratch) const {
    const Int experts = scores.cols;
    Int* next_row = reinterpret_cast<Int*>(scratch);
    std::fill_n(next_row, experts, 0);
    float *biases = scratch + 2 * experts, *scales = biases + experts;
    std::fill_n(biases, experts, 0.f);
    std::fill_n(scales, experts, 1.f);
    if (selection_bias) widen(selection_bias, 0, 0, experts, biases);
    if (expert_scales) widen(expert_scales, 0, 0, experts, scales);
    for (Int token = 0; token < scores.rows; ++token) choose(token, biases, scales, scales + experts, next_row);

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
  void choose(Int token, const float* biases, const float* scales, float* scratch, Int* counts) const {
    const Int experts = scores.cols;
    float *odds = scratch, *merits = odds + experts, *weights = shares.row(token);
    find_odds(scores.row(token), odds);
    for_vectors(experts, [&](Int i, auto n) { store(merits + i, load(odds + i, n) + load(biases + i, n), n); });
    if (top_groups < expert_groups) close_worst_groups(merits, merits + experts);

    float sum = 0;
    for (Int i = 0; i < places.cols; ++i) {
      const Int expert = index_of_largest(merits, experts);
      merits[expert] = -INFINITY;
      sum += odds[expert];
      weights[i] = odds[expert] * scales[expert];
      places.row<Int>(token)[i] = expert;
      ++counts[expert];
    }
    scale(weights, float(renormalize ? factor / (sum + eps) : factor), places.cols, weights);
  }

  void find_odds(const float* in, float* odds) const {
    const Int experts = scores.cols;
    if (use_sigmoid) return for_vectors(experts, [&](Int i, auto n) { store(odds + i, sigmoid(load(in + i, n)), n); });
    const float peak = in[index_of_largest(in, experts)];
    for_vectors(experts, [&](Int i, auto n) { store(odds + i, exp(load(in + i, n) - peak), n); });
    scale(odds, 1 / std::accumulate(odds, odds + experts, 0.f), experts, odds);
  }

  // A group is as good as the sum of its two best experts.
  void close_worst_groups(float* merits, float* sums) const {
    const Int size = scores.cols / expert_groups;
    for (Int group = 0; group < expert_groups; ++group) {
      float best = -INFINITY, second = -INFINITY;
      for (Int i = group * size; i < (group + 1) * size; ++i) {
        second = std::max(second, std::min(best, merits[i]));
        best = std::max(best, merits[i]);
      }
      sums[group] = best + second;
    }
    for (Int open = expert_groups; open > top_groups; --open) {
      const Int worst = std::min_element(sums, sums + expert_groups) - sums;
      sums[worst] = INFINITY;
      std::fill_n(merits + worst * size, size, -INFINITY);
    }
  }
};

// Multiplies each group of rows by its expert's rows of `weight`, and adds its row of the optional `bias`.
template <class Kernel>
struct GroupedLinear {
  Kernel all;
  Matrix groups;

  Int blocks() const { return ceil_div(all.out.cols, Kernel::kLeastColumns); }
  Plan plan() const { return {groups.rows * blocks(), Kernel::kScratch}; }

  void run(Int task, float* scratch) const {
    const Int* group = groups.row<Int>(task / blocks());
    const Int expert = group[0], row = group[1], count = group[2];
    if (count == 0) return;
    const Int rows = Kernel::weight_rows(all.out.cols);
    Kernel one = all;
    one.out = all.out.row_range(row, count);
    one.x = all.x.row_range(row, count);
    one.weight = all.weight.row_range(expert * rows, rows);
    if (all.bias) one.bias = all.bias.row_range(expert, 1);
    if (task % blocks() < one.tasks()) one.run(task % blocks(), scratch);
  }
};

// (up + 1) * gate * sigmoid(alpha * gate), with the gate cut off above the limit, and up on both sides.
struct ClampedSwiglu {
  Matrix out, gate, up;
  double limit, alpha;

  void row(Int r, float*) const {
    const Vec top = splat(float(limit));
    for_vectors(out.cols, [&](Int i, auto n) {
      Vec g = load(gate.row(r) + i, n), u = load(up.row(r) + i, n);
      g = g > top ? top : g;  // each comparison lets NaN through
      u = u > top ? top : u;
      u = u < -top ? -top : u;
      store(out.row(r) + i, (u + 1.f) * g * sigmoid(g * float(alpha)), n);
    });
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
