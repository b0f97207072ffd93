// Mamba-2's recurrence: the delta rule's state, with no erasing. It is float32 and updated in place.
#pragma once

#include "table.h"
#include "vec.h"

namespace litcache {

// dt = softplus(raw_dt + dt_bias);  S <- exp(-exp(A_log) dt) S + k (dt v)';  o = S'q + D v.
//
// The state is [head][key dim][value dim]. With nothing to erase, no cell of it depends on another, so each goes
// through several tokens while it is in a register.
struct StateSpace {
  Matrix out, q, k, v, raw_dt, dt_bias, A_log, D, table;
  Int slot, key_size, value_size;

  // A strip is the columns of the state that are in registers together, counted in vectors.
  static constexpr int kNarrowStrip = 2;  // for several tokens at once
  static constexpr int kWideStrip = 4;    // for a single token, which leaves more registers free
  // In a narrow strip a token holds 5 registers: 2 of dt v, 2 of output and its decay.
  // Allowing 8 for each leaves some to work in.
  static constexpr int kTokens = kRegisters / 8;
  static constexpr float kSoftplusThreshold = 20;  // above it softplus(x) is taken as x, as in PyTorch

  Int heads() const { return raw_dt.cols; }
  Plan plan() const { return {table.rows * heads()}; }

  void run(Int task, float*) const {
    const Span& span = span_at(table, task / heads());
    const Int head = task % heads(), end = span.start + span.count;
    float* state = static_cast<float*>(span.states[slot].second.data) + head * key_size * value_size;
    Int row = span.start;
    for (; row + kTokens <= end; row += kTokens) advance<kTokens, kNarrowStrip>(state, row, head);
    for (; row < end; ++row) advance<1, kWideStrip>(state, row, head);
  }

 private:
  struct Token {
    const float *query, *key, *value;
    float *output, dt, decay, D;
  };

  Token token_at(Int row, Int head) const {
    const Int heads_per_group = heads() / (k.cols / key_size);  // a group shares its q and k
    const Int key_start = head / heads_per_group * key_size;
    const Int value_start = head * value_size;
    const float biased_dt = raw_dt.row(row)[head] + dt_bias.row(0)[head];
    const float dt = biased_dt > kSoftplusThreshold ? biased_dt : std::log1p(std::exp(biased_dt));
    const float decay = std::exp(-std::exp(A_log.row(0)[head]) * dt);
    return {
        q.row(row) + key_start, k.row(row) + key_start, v.row(row) + value_start, out.row(row) + value_start, dt, decay,
        D.row(0)[head]};
  }

  // Takes one head through some tokens, in strips of columns that are as wide as will fit.
  template <int Tokens, int Vectors>
  void advance(float* state, Int row, Int head) const {
    Token tokens[Tokens];
    for (int t = 0; t < Tokens; ++t) tokens[t] = token_at(row + t, head);
    const std::integral_constant<Int, kLanes> all_lanes;  // a constant, so that loads and stores need no mask
    Int column = 0;
    for (; column + Vectors * kLanes <= value_size; column += Vectors * kLanes) {
      advance_strip<Tokens, Vectors>(state, tokens, column, all_lanes);
    }
    for (; column + kNarrowStrip * kLanes <= value_size; column += kNarrowStrip * kLanes) {
      advance_strip<Tokens, kNarrowStrip>(state, tokens, column, all_lanes);
    }
    for_vectors(value_size - column,
                [&](Int offset, auto lanes) { advance_strip<Tokens, 1>(state, tokens, column + offset, lanes); });
  }

  template <int Tokens, int Vectors, class Lanes>
  void advance_strip(float* __restrict state, const Token* tokens, Int column, Lanes lanes) const {
    const Int rows = key_size, width = value_size;
    Vec written[Tokens][Vectors], output[Tokens][Vectors], decay[Tokens];
    LITCACHE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      decay[t] = splat(tokens[t].decay);
      LITCACHE_UNROLL
      for (int c = 0; c < Vectors; ++c) {
        const Vec value = load(tokens[t].value + column + c * kLanes, lanes);
        written[t][c] = tokens[t].dt * value;
        output[t][c] = tokens[t].D * value;
      }
    }
    for (Int i = 0; i < rows; ++i) {
      float* cells = state + i * width + column;
      LITCACHE_UNROLL
      for (int c = 0; c < Vectors; ++c) {
        Vec cell = load(cells + c * kLanes, lanes);
        LITCACHE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          cell = decay[t] * cell + tokens[t].key[i] * written[t][c];
          output[t][c] += tokens[t].query[i] * cell;
        }
        store(cells + c * kLanes, cell, lanes);
      }
    }
    LITCACHE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      LITCACHE_UNROLL
      for (int c = 0; c < Vectors; ++c) store(tokens[t].output + column + c * kLanes, output[t][c], lanes);
    }
  }
};

}  // namespace litcache
