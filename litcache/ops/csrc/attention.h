// Causal softmax attention over each sequence's store: its shared segments, and then its private tail.
//
// Entry e of the tail lives in place e % capacity, which makes the tail of a sliding window a ring.
#pragma once

#include "bands.h"
#include "latent.h"
#include "softmax.h"

namespace litcache {

struct StoreKeysAndValues {
  Matrix q, k, v, table;  // v is absent where the values are the keys
  Int slot;
  Codec key_codec, value_codec;

  Int heads() const { return k.cols / key_codec.size; }
  Int head_groups() const { return k.rows > kKeyTile ? heads() : 1; }
  Plan plan() const { return {table.rows * head_groups()}; }

  void run(Int task, float*) const {
    const Span& span = span_at(table, task / head_groups());
    const SlotState& state = span.states[slot];
    const Int size = key_codec.size, first_entry = span.past - state.tail_offset, query_width = q.cols / heads();
    for (Int head = task % head_groups(); head < heads(); head += head_groups()) {
      const Entries keys(key_codec, state.first, head * state.capacity);
      const Entries values(value_codec, state.second, v ? head * state.capacity : 0);
      for (Int t = 0; t < span.count; ++t) {
        const Int row = span.start + t, place = (first_entry + t) % state.capacity;
        keys.write(k.row(row) + head * size, place, true);
        if (v) values.write(v.row(row) + head * size, place, false);
        if (!state.queries) continue;
        float* kept = state.queries + (span.past + t) % state.query_count * q.cols;
        std::copy_n(q.row(row) + head * query_width, query_width, kept + head * query_width);
      }
    }
  }
};

// As in attention.py. A window or a cap of 0 is none.
struct AttentionOptions {
  double scale;
  Int window;
  double softcap;
  Matrix sinks;

  Int oldest_visible(Int entry) const { return window ? std::max<Int>(0, entry + 1 - window) : 0; }
};

// A task takes a block of tokens, one KV head with all its query heads, and one of `splits` shares of the entries.
// It leaves that share's softmax output and log-sum-exp in row `split * tokens + token`.
struct Attention {
  Matrix out, log_sums, q, table;
  Int slot, kv_heads, head_size, splits;
  Codec key_codec, value_codec;
  AttentionOptions options;
  Int values_are_keys;  // then each run of keys is decoded into scratch space, which `value_codec` describes

  static constexpr Int kPositions = 128, kTileScores = kTileRows * kPositions, kBandScores = kBandRows * kLongestRun;
  static constexpr Int kScores = 2 * std::max(kTileScores, kBandScores);  // codes need a second copy

  Int group() const { return q.cols / head_size / kv_heads; }
  Int block_tokens() const { return kTileRows * ceil_div(16, group()); }
  Int untiled_size() const { return values_are_keys ? kPositions * head_size : 0; }

  Plan plan() const {
    Int blocks = 0;
    for (Int s = 0; s < table.rows; ++s) blocks += ceil_div(span_at(table, s).count, block_tokens());
    return {blocks * kv_heads * splits, kScores + untiled_size() + block_tokens() * group() * (2 * head_size + 2)};
  }

  void run(Int task, float* scratch) const {
    Int block = task / (kv_heads * splits), s = 0;
    for (Int blocks; block >= (blocks = ceil_div(span_at(table, s).count, block_tokens())); ++s) block -= blocks;
    attend(span_at(table, s), block * block_tokens(), task / splits % kv_heads, task % splits, scratch);
  }

 private:
  // A task's scratch space. It has a row for each of its tokens and query heads.
  struct Block {
    Int tokens, rows;
    float *scores, *untiled, *queries, *sums;
    Softmax* softmax;
  };

  // One head's entries in a segment or in the tail. The block's first token sees them up to `own`, and the next token
  // one more, as far as there are any.
  struct Run {
    Stored keys, values;
    const F16* biases;
    Int first_place, capacity, count, own;
  };

  template <class T>
  __attribute__((noinline)) void multiply_keys(float* out, const float* queries, Int rows, const T* keys, Int depth,
                                               Int width, Prefetcher& ahead) const {
    const Int tile_size = kKeyTile * key_codec.width();
    const auto locate = [=](Int i) { return keys + i * kLanes / kKeyTile * tile_size + i * kLanes % kKeyTile; };
    multiply({out, kPositions, queries, head_size, kKeyTile, depth, false}, rows, width / kLanes, locate, ahead);
  }

  template <class T>
  __attribute__((noinline)) void multiply_values(float* sums, const float* weights, Int rows, const T* values, Int size,
                                                 Int count, Prefetcher& ahead) const {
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
  void score(float* scores, const float* queries, Int rows, const Entries& keys, Int width, Prefetcher ahead) const {
    keys.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      constexpr bool kCoded = sizeof(type) == 1;
      float* products = scores + (kCoded ? kTileScores : 0);
      const auto* data = reinterpret_cast<decltype(type)*>(keys.data) + element * kKeyTile;
      multiply_keys(products, queries + first, rows, data, size, width, ahead);
      for (Int r = 0; kCoded && r < rows; ++r) {
        const float query_sum = sum_of(queries + r * head_size + first, size);
        for (Int p = 0, at = r * kPositions; p < width; p += kLanes, at += kLanes) {
          const Vec part = load(products + at) * load(keys.scale_at(group, p)) +
                           query_sum * load(keys.scale_at(key_codec.groups + group, p));
          store(scores + at, group ? load(scores + at) + part : part);
        }
      }
    });
  }

  // Adds the weighted values of entries [begin, end). The other weights are zero, and their places may hold anything.
  void gather(float* sums, float* weights, Int rows, const Entries& values, Int begin, Int end,
              Prefetcher ahead) const {
    values.for_groups([&](auto type, Int group, Int first, Int element, Int size) {
      constexpr bool kCoded = sizeof(type) == 1;
      float* scaled = weights + (kCoded ? kTileScores : 0);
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

  void cap_and_bias(float* scores, const F16* biases, Int width) const {
    const float cap = options.softcap;
    for (Int i = 0; cap != 0 && i < width; i += kLanes) store(scores + i, soft_cap(load(scores + i), cap));
    for (Int i = 0; biases && i < width; i += kLanes) store(scores + i, load(scores + i) + load(biases + i));
  }

  void attend_in_bands(const Block& block, const Entries& keys, const Entries& values, const F16* biases,
                       Int count) const {
    with_count<kBandRows>(block.rows, [&](auto constant) {
      constexpr int kRows = decltype(constant)::value;
      score_run<kRows>(block.scores, block.queries, keys, count);
      // The values begin to arrive during the softmax.
      prefetch_scales(values, count);
      for (Int r = 0; r < block.rows; ++r) {
        prefetch<kStreamLead / kBandRows>(uintptr_t(values.data) + r * kStreamLead / kBandRows);
        cap_and_bias(block.scores + r * kLongestRun, biases, count);
        block.softmax[r].reweigh(block.scores + r * kLongestRun, count, 0, count, block.sums + r * head_size,
                                 head_size);
      }
      gather_run<kRows>(block.sums, block.scores, block.scores + kBandScores, values, count);
    });
  }

  void attend_to_run(const Block block, const Run run, Int split) const {
    const Int heads = group(), oldest = options.oldest_visible(run.own), aligned = oldest - oldest % kKeyTile;
    const Int share = round_up(ceil_div(run.count - aligned, splits), kKeyTile);
    const Int end = std::min(run.count, aligned + (split + 1) * share);
    const bool fits_bands = block.tokens == 1 && block.rows <= kBandRows && !values_are_keys;
    for (Int entry = aligned + split * share, count; entry < end; entry += count) {
      const Int place = entry % run.capacity, adjacent = std::min(end - entry, run.capacity - place);
      const Entries keys(key_codec, run.keys, run.first_place + place);
      const Entries values = values_are_keys ? Entries(value_codec, {block.untiled, nullptr}, 0)
                                             : Entries(value_codec, run.values, run.first_place + place);
      const F16* biases = run.biases ? run.biases + place : nullptr;
      count = std::min(kLongestRun, adjacent) / kRunStep * kRunStep;
      if (count && fits_bands && entry >= oldest) {
        attend_in_bands(block, keys, values, biases, count);
        continue;
      }
      count = std::min(kPositions, adjacent);
      const Int width = round_up(count, kKeyTile), skipped = std::max<Int>(0, oldest - entry);
      if (values_are_keys) untile_keys(keys, width, block.untiled);
      for (Int r = 0; r < block.rows; r += kTileRows) {
        const Int tile_rows = std::min<Int>(kTileRows, block.rows - r);
        if (run.own + (r + tile_rows - 1) / heads < entry) continue;
        // The values arrive while the keys are scored, and the next keys while the values are summed.
        const Int turn = r == 0 ? tile_vectors(tile_rows) * kLanes : 0;
        score(block.scores, block.queries + r * head_size, tile_rows, keys, width,
              {values.data, 0, turn * value_codec.entry_bytes() / head_size});
        for (Int i = r; i < r + tile_rows; ++i) {
          const Int own = run.own + i / heads;
          cap_and_bias(block.scores + (i - r) * kPositions, biases, width);
          block.softmax[i].reweigh(block.scores + (i - r) * kPositions, width, options.oldest_visible(own) - entry,
                                   std::min(count, own + 1 - entry), block.sums + i * head_size, head_size);
        }
        gather(block.sums + r * head_size, block.scores, tile_rows, values, skipped, count,
               {keys.data, count * key_codec.entry_bytes(), turn * key_codec.entry_bytes() / head_size});
      }
    }
  }

  void attend(const Span& span, Int first_token, Int head, Int split, float* scratch) const {
    const Int heads = group(), tokens = std::min(block_tokens(), span.count - first_token), rows = tokens * heads;
    const Int first_row = span.start + first_token, width = heads * head_size;
    float *untiled = scratch + kScores, *queries = untiled + untiled_size(), *sums = queries + rows * head_size;
    Softmax* softmax = reinterpret_cast<Softmax*>(sums + rows * head_size);
    const Block block{tokens, rows, scratch, untiled, queries, sums, softmax};
    for (Int t = 0; t < tokens; ++t) {
      scale(q.row(first_row + t) + head * width, options.scale, width, queries + t * width);
    }
    std::fill_n(sums, rows * head_size, 0.f);
    std::fill_n(block.softmax, rows, Softmax{});
    // A sink is a score with no value. Only one share may count it.
    for (Int r = 0; options.sinks && split == 0 && r < rows; ++r) {
      widen(options.sinks, 0, head * heads + r % heads, 1, &block.softmax[r].peak);
      block.softmax[r].total = 1;
    }

    const SlotState& state = span.states[slot];
    for (Int s = 0; s < state.segment_count; ++s) {
      const Segment& segment = state.segments(head)[s];
      const F16* biases = static_cast<const F16*>(segment.biases);
      attend_to_run(block, {segment.keys, segment.values, biases, 0, segment.count, segment.count, segment.count},
                    split);
    }
    const Int own = span.past - state.tail_offset + first_token;
    const Run tail{state.first, state.second, nullptr, head * state.capacity, state.capacity, own + tokens, own};
    attend_to_run(block, tail, split);

    for (Int r = 0; r < rows; ++r) {
      const Int row = split * q.rows + first_row + r / heads, query_head = head * heads + r % heads;
      block.softmax[r].finish(sums + r * head_size, head_size, out.row(row) + query_head * head_size);
      log_sums.row(row)[query_head] = block.softmax[r].log_sum();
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
