// The recurrent layer: decay gate and delta rule. State is float32 and updated in place.
#pragma once

#include "table.h"
#include "vec.h"

namespace litcache {

// out = -exp(log_rate) * softplus(x + bias), with one rate for each head.
struct LogDecay {
  Matrix out, x, log_rate, bias;

  Plan plan() const { return {RowTasks(out).count()}; }

  void run(Int task, float*) const {
    const RowTasks tasks(out);
    const Int width = x.cols / log_rate.cols;
    for (Int head = 0; head < log_rate.cols; ++head) {
      const float rate = std::exp(log_rate.row(0)[head]);
      for (Int row = tasks.begin(task); row < tasks.end(task); ++row) {
        for (Int c = head * width; c < (head + 1) * width; ++c) {
          const float z = x.row(row)[c] + bias.row(0)[c];
          out.row(row)[c] = -rate * (z > 20 ? z : std::log1p(std::exp(z)));
        }
      }
    }
  }
};

// A gate of the delta rule. Each of its `heads` heads has either one value, or one for each channel.
struct Gate {
  Matrix values;
  Int heads;

  // Writes one token's gate for a value head as `count` values. Adjacent value heads may share a head of the gate.
  void expand(Int row, Int head, Int value_heads, Int count, float* out) const {
    const Int width = values.cols / heads;
    const float* in = values.row(row) + head / (value_heads / heads) * width;
    width == 1 ? std::fill_n(out, count, *in) : std::copy_n(in, count, out);
  }
};

// S <- diag(e^g) S;  u = w * v - S'(b * k);  S <- S + k u';  o = S'q.  The state is [head][key dim][value dim].
//
// g is `log_decay`, b is `erase`, w is `write`, and ' transposes. The code calls u the update.
//
// The columns of S are independent, so a strip of them stays in the L1 cache for a whole block of tokens.
struct DeltaRule {
  Matrix out, q, k, v;
  Gate log_decay, erase, write;
  Matrix table;
  Int slot, key_size, value_size;

  static constexpr int kVectors = 4, kBands = 4;
  static constexpr Int kStrip = kVectors * kLanes, kTokens = 32;

  Int heads() const { return v.cols / value_size; }
  Int token_floats() const { return round_up(value_size, kStrip) + 4 * key_size; }
  Plan plan() const { return {table.rows * heads(), key_size * kStrip + kTokens * token_floats()}; }

  void run(Int task, float* scratch) const {
    const Span& span = span_at(table, task / heads());
    const Int head = task % heads();
    float* state = static_cast<float*>(span.states[slot].second.data) + head * key_size * value_size;
    float *strip = scratch, *prepared = scratch + key_size * kStrip;
    if (span.count == 1 && key_size % kBands == 0) {
      prepare(span.start, head, token_at(prepared, 0));
      return advance_in_place(state, token_at(prepared, 0), out.row(span.start) + head * value_size);
    }
    for (Int i = 0; i < key_size * value_size; i += 16) __builtin_prefetch(state + i, 1, 2);
    const Int end = span.start + span.count;
    for (Int row = span.start; row < end; row += kTokens) {
      const Int tokens = std::min(kTokens, end - row);
      for (Int t = 0; t < tokens; ++t) prepare(row + t, head, token_at(prepared, t));
      for (Int column = 0; column < value_size; column += kStrip) {
        const Int width = std::min(kStrip, value_size - column);
        if (width < kStrip) std::fill_n(strip, key_size * kStrip, 0.f);
        for (Int i = 0; i < key_size; ++i) scale(state + i * value_size + column, 1.f, width, strip + i * kStrip);
        Strip update = first_update(strip, token_at(prepared, 0), column);
        for (Int t = 0; t < tokens; ++t) {
          if (column == 0) prefetch_token(std::min(row + kTokens + t, end - 1), head);
          const Token next = token_at(prepared, std::min(t + 1, tokens - 1));
          const Strip output = advance(strip, token_at(prepared, t), next, column, update);
          std::memcpy(out.row(row + t) + head * value_size + column, &output, width * sizeof(float));
        }
        for (Int i = 0; i < key_size; ++i) scale(strip + i * kStrip, 1.f, width, state + i * value_size + column);
      }
    }
  }

 private:
  // One token's inputs for one head, in the scratch space, as `prepare` leaves them.
  struct Token {
    float *query, *key, *decay, *probe, *value;  // probe is decay * erase * key; value is already gated
  };

  Token token_at(float* prepared, Int t) const {
    float* p = prepared + t * token_floats();
    return {p, p + key_size, p + 2 * key_size, p + 3 * key_size, p + 4 * key_size};
  }

  // One row's columns of a strip.
  struct Strip {
    Vec vectors[kVectors];
  };

  // Several value heads may share a key head.
  Int key_offset(Int head) const { return head / (heads() / (k.cols / key_size)) * key_size; }

  // Prefetches a token's inputs and output, since rows are too far apart for the processor to do so by itself.
  void prefetch_token(Int row, Int head) const {
    for (Int i = 0; i < key_size; i += 16) {
      __builtin_prefetch(q.row(row) + key_offset(head) + i, 0, 2);
      __builtin_prefetch(k.row(row) + key_offset(head) + i, 0, 2);
    }
    for (Int i = 0; i < value_size; i += 16) {
      __builtin_prefetch(v.row(row) + head * value_size + i, 0, 2);
      __builtin_prefetch(out.row(row) + head * value_size + i, 0, 2);
    }
  }

  // Fills `token`: it normalises the query and the key, and applies the gates.
  void prepare(Int row, Int head, const Token& token) const {
    const Int offset = key_offset(head);
    const float *query = q.row(row) + offset, *key = k.row(row) + offset, *value = v.row(row) + head * value_size;
    scale(query, 1 / std::sqrt((dot(query, query, key_size) + 1e-6f) * key_size), key_size, token.query);
    scale(key, 1 / std::sqrt(dot(key, key, key_size) + 1e-6f), key_size, token.key);
    log_decay.expand(row, head, heads(), key_size, token.decay);
    erase.expand(row, head, heads(), key_size, token.probe);
    for_vectors(key_size, [&](Int i, auto n) {
      const Vec decay = exp(load(token.decay + i, n));
      store(token.decay + i, decay, n);
      store(token.probe + i, decay * load(token.probe + i, n) * load(token.key + i, n), n);
    });
    write.expand(row, head, heads(), value_size, token.value);
    float* gated = token.value;
    for_vectors(value_size, [&](Int i, auto n) { store(gated + i, load(gated + i, n) * load(value + i, n), n); });
    std::fill(token.value + value_size, token.value + round_up(value_size, kStrip), 0.f);
  }

  // Advances the state by a single token. That is bound by memory, so it copies no strips, and reads whole rows from a
  // few bands at once (see streams.h). The first loop turns `token.value` into the update, and the second applies it.
  void advance_in_place(float* state, const Token token, float* output) const {
    const Int band = key_size / kBands, width = value_size;
    for (Int i = 0; i < band; ++i) {
      for_vectors(width, [&](Int c, auto n) {
        Vec update = load(token.value + c, n);
        LITCACHE_UNROLL
        for (int b = 0; b < kBands; ++b) {
          update -= token.probe[b * band + i] * load(state + (b * band + i) * width + c, n);
        }
        store(token.value + c, update, n);
      });
    }
    std::fill_n(output, width, 0.f);
    for (Int i = 0; i < key_size; ++i) {
      const float decay = token.decay[i], key = token.key[i], query = token.query[i];
      for_vectors(width, [&](Int c, auto n) {
        const Vec cell = decay * load(state + i * width + c, n) + key * load(token.value + c, n);
        store(state + i * width + c, cell, n);
        store(output + c, load(output + c, n) + query * cell, n);
      });
    }
  }

  // The update of a block's first token. `advance` works out those of the others.
  LITCACHE_INLINE Strip first_update(const float* strip, const Token token, Int column) const {
    Strip update = read_as<Strip>(token.value + column);
    for (Int i = 0; i < key_size; ++i) {
      LITCACHE_UNROLL
      for (int c = 0; c < kVectors; ++c) update.vectors[c] -= token.probe[i] * load(strip + i * kStrip + c * kLanes);
    }
    return update;
  }

  // Writes a token's `update` into the strip, and returns the token's output.
  // In the same pass it works out the next token's update, which it leaves in `update`.
  LITCACHE_INLINE Strip advance(float* __restrict strip, const Token token, const Token next, Int column,
                                Strip& update) const {
    const Int rows = key_size;
    Strip output{}, next_update = read_as<Strip>(next.value + column);
    for (Int i = 0; i < rows; ++i) {
      const float decay = token.decay[i], key = token.key[i], query = token.query[i], probe = next.probe[i];
      LITCACHE_UNROLL
      for (int c = 0; c < kVectors; ++c) {
        const Vec cell = decay * load(strip + i * kStrip + c * kLanes) + key * update.vectors[c];
        store(strip + i * kStrip + c * kLanes, cell);
        output.vectors[c] += query * cell;
        next_update.vectors[c] -= probe * cell;
      }
    }
    update = next_update;
    return output;
  }
};

}  // namespace litcache
