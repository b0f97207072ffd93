// The online softmax, which takes one query's scores a run at a time.
#pragma once

#include "vec.h"

namespace litcache {

struct Softmax {
  float peak = -1e30f;  // finite, so that a masked score minus the peak is never NaN
  float total = 0;

  // Turns `width` scores, a multiple of kLanes, into weights, of which only [begin, end) may be non-zero.
  // `sums` has the `size` weighted values of the earlier runs, and is rescaled to match.
  void reweigh(float* scores, Int width, Int begin, Int end, float* sums, Int size) {
    std::fill(scores, scores + std::clamp<Int>(begin, 0, width), -INFINITY);
    std::fill(scores + std::clamp<Int>(end, 0, width), scores + width, -INFINITY);
    Vec peaks = splat(peak), totals{};
    for (Int i = 0; i < width; i += kLanes) peaks = max(load(scores + i), peaks);
    const float new_peak = max_lanes(peaks);
    for (Int i = 0; i < width; i += kLanes) {
      const Vec weights = exp(load(scores + i) - new_peak);
      store(scores + i, weights);
      totals += weights;
    }
    if (new_peak != peak) {
      const float shrink = exp(splat(peak - new_peak))[0];
      scale(sums, shrink, size, sums);
      total *= shrink;
      peak = new_peak;
    }
    total += sum_lanes(totals);
  }

  // A query that has seen nothing gets zeros.
  void finish(const float* sums, Int size, float* out) const { scale(sums, total == 0 ? 0 : 1 / total, size, out); }

  float log_sum() const { return peak + std::log(total); }
};

}  // namespace litcache
