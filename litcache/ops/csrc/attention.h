// Causal softmax attention over per-sequence storage.
//
// Keys are [head][slot / 16][dim][slot % 16], so that scores need no horizontal sums; values are
// [head][slot][dim]. Position p lives in slot p % slots, which makes the storage of a sliding window a ring.
#pragma once

#include "tile.h"

namespace litcache {

constexpr Int kKeyTile = 16;

struct StoreKeysAndValues {
  Matrix k, v, table;
  Int layer, head_size;
  DType dtype;

  Int heads() const { return k.cols / head_size; }
  Int head_groups() const { return k.rows > kKeyTile ? heads() : 1; }
  Plan plan() const { return {table.rows * head_groups()}; }

  void run(Int task, float*) const {
    const Span& span = span_at(table, task / head_groups());
    const Storage& storage = span.layers[layer];
    with_type(dtype, [&](auto type) {
      using T = decltype(type);
      for (Int head = task % head_groups(); head < heads(); head += head_groups()) {
        for (Int t = 0; t < span.count; ++t) {
          const Int slot = head * storage.slots + (span.past + t) % storage.slots, lane = slot % kKeyTile;
          T* key = static_cast<T*>(storage.first) + (slot - lane) * head_size + lane;
          T* value = static_cast<T*>(storage.second) + slot * head_size;
          for (Int d = 0; d < head_size; ++d) {
            narrow(k.row(span.start + t)[head * head_size + d], key + d * kKeyTile);
            narrow(v.row(span.start + t)[head * head_size + d], value + d);
          }
        }
      }
    });
  }
};

// A task takes a block of tokens, one KV head with all its query heads, and one of `splits` ranges of positions.
// It leaves that range's softmax output and log-sum-exp in row `split * tokens + token`.
struct Attention {
  Matrix out, log_sums, q, table;
  Int layer, kv_heads, head_size, window, splits;
  DType dtype;
  double score_scale;

  static constexpr Int kPositions = 128;

  Int group() const { return q.cols / head_size / kv_heads; }
  Int block_tokens() const { return kTileRows * ceil_div(16, group()); }

  Plan plan() const {
    Int blocks = 0;
    for (Int s = 0; s < table.rows; ++s) blocks += ceil_div(span_at(table, s).count, block_tokens());
    return {blocks * kv_heads * splits, kTileRows * kPositions + block_tokens() * group() * (2 * head_size + 2)};
  }

  void run(Int task, float* scratch) const {
    Int block = task / (kv_heads * splits), s = 0;
    for (Int blocks; block >= (blocks = ceil_div(span_at(table, s).count, block_tokens())); ++s) block -= blocks;
    with_type(dtype, [&](auto type) {
      attend<decltype(type)>(span_at(table, s), block * block_tokens(), task / splits % kv_heads, task % splits,
                             scratch);
    });
  }

 private:
  Int oldest_visible(Int position) const { return window ? std::max<Int>(0, position + 1 - window) : 0; }

  // One step of the online softmax: turns scores into weights, of which only [begin, end) may be non-zero.
  void reweigh(float* scores, Int width, Int begin, Int end, float& peak, float& total, float* sums) const {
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
      scale(sums, shrink, head_size, sums);
      total *= shrink;
      peak = new_peak;
    }
    total += sum_lanes(totals);
  }

  template <class T>
  __attribute__((noinline)) void score(float* scores, const float* queries, Int rows, const T* keys, Int width,
                                       Prefetcher ahead) const {
    const Int tile_size = kKeyTile * head_size;
    const auto locate = [=](Int i) { return keys + i * kLanes / kKeyTile * tile_size + i * kLanes % kKeyTile; };
    multiply({scores, kPositions, queries, head_size, kKeyTile, head_size, false}, rows, width / kLanes, locate, ahead);
  }

  template <class T>
  __attribute__((noinline)) void gather(float* sums, const float* weights, Int rows, const T* values, Int count,
                                        Prefetcher ahead) const {
    const auto locate = [=](Int i) { return values + i * kLanes; };
    multiply({sums, head_size, weights, kPositions, head_size, count, true}, rows, head_size / kLanes, locate, ahead);
    const Int rest = head_size % kLanes, done = head_size - rest;
    for (Int r = 0; rest && r < rows; ++r) {
      Vec sum = load(sums + r * head_size + done, rest);
      for (Int p = 0; p < count; ++p) sum += weights[r * kPositions + p] * load(values + p * head_size + done, rest);
      store(sums + r * head_size + done, sum, rest);
    }
  }

  template <class T>
  void attend(const Span& span, Int first_token, Int head, Int split, float* scratch) const {
    const Storage& storage = span.layers[layer];
    const Int heads = group(), tokens = std::min(block_tokens(), span.count - first_token), rows = tokens * heads;
    const Int first_row = span.start + first_token, first_position = span.past + first_token;
    float *scores = scratch, *queries = scores + kTileRows * kPositions, *sums = queries + rows * head_size;
    float *peaks = sums + rows * head_size, *totals = peaks + rows;
    for (Int t = 0; t < tokens; ++t) {
      const Int width = heads * head_size;
      scale(q.row(first_row + t) + head * width, score_scale, width, queries + t * width);
    }
    std::fill_n(sums, rows * head_size, 0.f);
    std::fill_n(peaks, rows, -1e30f);  // finite, so that a masked score minus the peak is never NaN
    std::fill_n(totals, rows, 0.f);

    const Int oldest = oldest_visible(first_position), aligned = oldest - oldest % kKeyTile;
    const Int share = round_up(ceil_div(first_position + tokens - aligned, splits), kKeyTile);
    const Int end = std::min(first_position + tokens, aligned + (split + 1) * share);
    for (Int position = aligned + split * share, count; position < end; position += count) {
      const Int slot = position % storage.slots, offset = (head * storage.slots + slot) * head_size;
      const T *keys = static_cast<T*>(storage.first) + offset, *values = static_cast<T*>(storage.second) + offset;
      count = std::min({kPositions, end - position, storage.slots - slot});
      const Int width = round_up(count, kKeyTile), skipped = std::max<Int>(0, oldest - position);
      for (Int r = 0; r < rows; r += kTileRows) {
        const Int tile_rows = std::min<Int>(kTileRows, rows - r);
        if (first_position + (r + tile_rows - 1) / heads < position) continue;
        // The values arrive while the keys are scored, and the next keys while the values are summed.
        const Int step = r == 0 ? tile_vectors(tile_rows) * kLanes * sizeof(T) : 0;
        score(scores, queries + r * head_size, tile_rows, keys, width, {values, 0, step});
        for (Int i = r; i < r + tile_rows; ++i) {
          const Int own = first_position + i / heads;
          reweigh(scores + (i - r) * kPositions, width, oldest_visible(own) - position,
                  std::min(count, own + 1 - position), peaks[i], totals[i], sums + i * head_size);
        }
        gather(sums + r * head_size, scores + skipped, tile_rows, values + skipped * head_size, count - skipped,
               {keys, Int(count * head_size * sizeof(T)), step});
      }
    }

    for (Int r = 0; r < rows; ++r) {
      const Int row = split * q.rows + first_row + r / heads, query_head = head * heads + r % heads;
      const float inverse = totals[r] == 0 ? 0 : 1 / totals[r];  // a range may hold nothing that this query sees
      scale(sums + r * head_size, inverse, head_size, out.row(row) + query_head * head_size);
      log_sums.row(row)[query_head] = peaks[r] + std::log(totals[r]);
    }
  }
};

// Joins the outputs of attention over disjoint ranges of positions, weighting each by its log-sum-exp.
struct MergeAttention {
  Matrix out, parts, log_sums;

  Plan plan() const { return {RowTasks(out).count()}; }

  void run(Int task, float*) const {
    const RowTasks tasks(out);
    const Int head_size = out.cols / log_sums.cols;
    for (Int row = tasks.begin(task); row < tasks.end(task); ++row) {
      for (Int head = 0; head < log_sums.cols; ++head) {
        float peak = -INFINITY, total = 0, *merged = out.row(row) + head * head_size;
        for (Int part = row; part < parts.rows; part += out.rows) peak = std::max(peak, log_sums.row(part)[head]);
        std::fill_n(merged, head_size, 0.f);
        for (Int part = row; part < parts.rows; part += out.rows) {
          const float weight = std::exp(log_sums.row(part)[head] - peak);
          add_scaled(parts.row(part) + head * head_size, weight, head_size, merged);
          total += weight;
        }
        scale(merged, 1 / total, head_size, merged);
      }
    }
  }
};

}  // namespace litcache
