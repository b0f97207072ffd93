// Causal softmax attention over per-sequence storage.
//
// Each head has a run of slots. Entry p lives in slot p % slots, which makes the storage of a sliding window a ring.
#pragma once

#include "bands.h"

namespace litcache {

struct StoreKeysAndValues {
  Matrix q, k, v, table;
  Int layer;
  Codec key_codec, value_codec;

  Int heads() const { return k.cols / key_codec.size; }
  Int head_groups() const { return k.rows > kKeyTile ? heads() : 1; }
  Plan plan() const { return {table.rows * head_groups()}; }

  void run(Int task, float*) const {
    const Span& span = span_at(table, task / head_groups());
    const Storage& storage = span.layers[layer];
    const Int size = key_codec.size, held = storage.held(span.past), query_width = q.cols / heads();
    for (Int head = task % head_groups(); head < heads(); head += head_groups()) {
      const Slots keys(key_codec, storage.first, head * storage.slots);
      const Slots values(value_codec, storage.second, head * storage.slots);
      for (Int t = 0; t < span.count; ++t) {
        const Int row = span.start + t, slot = (held + t) % storage.slots;
        keys.write(k.row(row) + head * size, slot, true);
        values.write(v.row(row) + head * size, slot, false);
        if (!storage.queries) continue;
        float* kept = storage.queries + (span.past + t) % storage.interval * q.cols;
        std::copy_n(q.row(row) + head * query_width, query_width, kept + head * query_width);
      }
    }
  }
};

// A task takes a block of tokens, one KV head with all its query heads, and one of `splits` ranges of positions.
// It leaves that range's softmax output and log-sum-exp in row `split * tokens + token`.
struct Attention {
  Matrix out, log_sums, q, table;
  Int layer, kv_heads, head_size, window, splits;
  Codec key_codec, value_codec;
  double score_scale;

  static constexpr Int kPositions = 128, kScores = std::max(2 * kTileRows * kPositions, kBandRows * kLongestRun);

  Int group() const { return q.cols / head_size / kv_heads; }
  Int block_tokens() const { return kTileRows * ceil_div(16, group()); }

  Plan plan() const {
    Int blocks = 0;
    for (Int s = 0; s < table.rows; ++s) blocks += ceil_div(span_at(table, s).count, block_tokens());
    return {blocks * kv_heads * splits, kScores + block_tokens() * group() * (2 * head_size + 2)};
  }

  void run(Int task, float* scratch) const {
    Int block = task / (kv_heads * splits), s = 0;
    for (Int blocks; block >= (blocks = ceil_div(span_at(table, s).count, block_tokens())); ++s) block -= blocks;
    attend(span_at(table, s), block * block_tokens(), task / splits % kv_heads, task % splits, scratch);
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
  __attribute__((noinline)) void multiply_keys(float* out, const float* queries, Int rows, const T* keys, Int depth,
                                               Int width, Prefetcher& ahead) const {
    const Int tile_size = kKeyTile * key_codec.width();
    const auto locate = [=](Int i) { return keys + i * kLanes / kKeyTile * tile_size + i * kLanes % kKeyTile; };
    multiply({out, kPositions, queries, head_size, kKeyTile, depth, false}, rows, width / kLanes, locate, ahead);
  }

  template <class T>
  __attribute__((noinline)) void multiply_values(float* sums, const float* weights, Int rows, const T* values,
                                                 Int size, Int count, Prefetcher& ahead) const {
    const Int stride = value_codec.width(), rest = size % kLanes, done = size - rest;
    const auto locate = [=](Int i) { return values + i * kLanes; };
    multiply({sums, head_size, weights, kPositions, stride, count, true}, rows, size / kLanes, locate, ahead);
    for (Int r = 0; rest && r < rows; ++r) {
      Vec sum = load(sums + r * head_size + done, rest);
      for (Int p = 0; p < count; ++p) sum += weights[r * kPositions + p] * load(values + p * stride + done, rest);
      store(sums + r * head_size + done, sum, rest);
    }
  }

  // Codes are multiplied as they are. Their scale and offset apply to the products, which are far fewer.
  void score(float* scores, const float* queries, Int rows, const Slots& keys, Int width, Prefetcher ahead) const {
    keys.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      constexpr bool kCoded = sizeof(type) == 1;
      float* products = scores + kCoded * kTileRows * kPositions;
      const auto* data = reinterpret_cast<decltype(type)*>(keys.data) + element * kKeyTile;
      multiply_keys(products, queries + first, rows, data, size, width, ahead);
      for (Int r = 0; kCoded && r < rows; ++r) {
        Vec query{};
        for_vectors(size, [&](Int i, auto n) { query += load(queries + r * head_size + first + i, n); });
        const float query_sum = sum_lanes(query);
        for (Int p = 0, at = r * kPositions; p < width; p += kLanes, at += kLanes) {
          const Vec part = load(products + at) * load(keys.scale_at(group, p)) +
                           query_sum * load(keys.scale_at(key_codec.groups + group, p));
          store(scores + at, group ? load(scores + at) + part : part);
        }
      }
    });
  }

  // Adds the weighted values of slots [begin, end). The other weights are zero, and their slots may hold anything.
  void gather(float* sums, float* weights, Int rows, const Slots& values, Int begin, Int end, Prefetcher ahead) const {
    values.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      constexpr bool kCoded = sizeof(type) == 1;
      float* scaled = weights + kCoded * kTileRows * kPositions;
      for (Int r = 0; kCoded && r < rows; ++r) {
        Vec offsets{};
        for (Int p = 0, at = r * kPositions; p < end; p += kLanes, at += kLanes) {
          const Vec weight = load(weights + at);
          store(scaled + at, weight == 0.f ? Vec{} : weight * load(values.scale_at(group, p)));
          offsets += weight == 0.f ? Vec{} : weight * load(values.scale_at(value_codec.groups + group, p));
        }
        float *out = sums + r * head_size + first, offset = sum_lanes(offsets);
        for_vectors(size, [&](Int i, auto n) { store(out + i, load(out + i, n) + offset, n); });
      }
      const auto* data = reinterpret_cast<decltype(type)*>(values.data) + begin * value_codec.width() + element;
      multiply_values(sums + first, scaled + begin, rows, data, size, end - begin, ahead);
    });
  }

  void attend_in_bands(float* scores, const float* queries, Int rows, const Slots& keys, const Slots& values, Int count,
                       float* peaks, float* totals, float* sums) const {
    with_count<kBandRows>(rows, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
      with_type(DType(key_codec.format), [&](auto type) {
        score_bands<kRows>(scores, queries, reinterpret_cast<decltype(type)*>(keys.data), head_size, count);
      });
      for (Int r = 0; r < rows; ++r) {
        reweigh(scores + r * kLongestRun, count, 0, count, peaks[r], totals[r], sums + r * head_size);
      }
      with_type(DType(value_codec.format), [&](auto type) {
        gather_bands<kRows>(sums, scores, reinterpret_cast<decltype(type)*>(values.data), head_size, count);
      });
    });
  }

  void attend(const Span& span, Int first_token, Int head, Int split, float* scratch) const {
    const Storage& storage = span.layers[layer];
    const Int heads = group(), tokens = std::min(block_tokens(), span.count - first_token), rows = tokens * heads;
    const Int first_row = span.start + first_token, first_position = storage.held(span.past) + first_token;
    float *scores = scratch, *queries = scores + kScores, *sums = queries + rows * head_size;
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
      const Int slot = position % storage.slots, first_slot = head * storage.slots + slot;
      const Slots keys(key_codec, storage.first, first_slot), values(value_codec, storage.second, first_slot);
      count = std::min({kLongestRun, end - position, storage.slots - slot}) / kRunStep * kRunStep;
      if (count && tokens == 1 && rows <= kBandRows && position >= oldest && !key_codec.groups && !value_codec.groups) {
        attend_in_bands(scores, queries, rows, keys, values, count, peaks, totals, sums);
        continue;
      }
      count = std::min({kPositions, end - position, storage.slots - slot});
      const Int width = round_up(count, kKeyTile), skipped = std::max<Int>(0, oldest - position);
      for (Int r = 0; r < rows; r += kTileRows) {
        const Int tile_rows = std::min<Int>(kTileRows, rows - r);
        if (first_position + (r + tile_rows - 1) / heads < position) continue;
        // The values arrive while the keys are scored, and the next keys while the values are summed.
        const Int turn = r == 0 ? tile_vectors(tile_rows) * kLanes : 0;
        score(scores, queries + r * head_size, tile_rows, keys, width,
              {values.data, 0, turn * value_codec.slot_bytes() / head_size});
        for (Int i = r; i < r + tile_rows; ++i) {
          const Int own = first_position + i / heads;
          reweigh(scores + (i - r) * kPositions, width, oldest_visible(own) - position,
                  std::min(count, own + 1 - position), peaks[i], totals[i], sums + i * head_size);
        }
        gather(sums + r * head_size, scores, tile_rows, values, skipped, count,
               {keys.data, count * key_codec.slot_bytes(), turn * key_codec.slot_bytes() / head_size});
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
