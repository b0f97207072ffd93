// Mamba-2's recurrence: the delta rule's state, with no erasing. It is float32 and updated in place.
#pragma once

#include "table.h"
#include "vec.h"

namespace litcache {

// dt = softplus(step + step_bias);  S <- exp(-exp(log_rate) dt) S + k (dt v)';  o = S'q + skip v.
//
// The state is [head][key dim][value dim]. With nothing to erase, no cell of it depends on another, so each goes
// through several tokens while it is in a register.
struct StateSpace {
  Matrix out, q, k, v, step, step_bias, log_rate, skip, table;
  Int slot, key_size, value_size;

  static constexpr int kTokens = kRegisters / 8;

  Int heads() const { return step.cols; }
  Plan plan() const { return {table.rows * heads()}; }

  void run(Int task, float*) const {
    const Span& span = span_at(table, task / heads());
    const Int head = task % heads(), end = span.start + span.count;
    float* state = static_cast<float*>(span.states[slot].second.data) + head * key_size * value_size;
    Int row = span.start;
    for (; row + kTokens <= end; row += kTokens) advance<kTokens, 2>(state, row, head);
    for (; row < end; ++row) advance<1, 4>(state, row, head);
  }

 private:
  struct Token {
    const float *query, *key, *value;
    float *output, dt, decay, skip;
  };

  Token token_at(Int row, Int head) const {
    const Int group = head / (heads() / (k.cols / key_size)) * key_size, own = head * value_size;
    const float z = step.row(row)[head] + step_bias.row(0)[head];
    const float dt = z > 20 ? z : std::log1p(std::exp(z));
    const float decay = std::exp(-std::exp(log_rate.row(0)[head]) * dt);
    return {q.row(row) + group, k.row(row) + group, v.row(row) + own, out.row(row) + own, dt, decay, skip.row(0)[head]};
  }

  // Takes one head through some tokens, in strips of columns that are as wide as will fit.
  template <int Tokens, int Vectors>
  void advance(float* state, Int row, Int head) const {
    Token tokens[Tokens];
    for (int t = 0; t < Tokens; ++t) tokens[t] = token_at(row + t, head);
    const std::integral_constant<Int, kLanes> whole;
    Int column = 0;
    for (; column + Vectors * kLanes <= value_size; column += Vectors * kLanes) {
      advance_strip<Tokens, Vectors>(state, tokens, column, whole);
    }
    for (; column + 2 * kLanes <= value_size; column += 2 * kLanes) advance_strip<Tokens, 2>(state, tokens, column, whole);
    for_vectors(value_size - column, [&](Int i, auto n) { advance_strip<Tokens, 1>(state, tokens, column + i, n); });
  }

  template <int Tokens, int Vectors, class Lanes>
  void advance_strip(float* __restrict state, const Token* tokens, Int column, Lanes n) const {
    const Int rows = key_size, width = value_size;
    Vec written[Tokens][Vectors], output[Tokens][Vectors], decay[Tokens];
    LITCACHE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      decay[t] = splat(tokens[t].decay);
      LITCACHE_UNROLL
      for (int c = 0; c < Vectors; ++c) {
        const Vec value = load(tokens[t].value + column + c * kLanes, n);
        written[t][c] = tokens[t].dt * value;
        output[t][c] = tokens[t].skip * value;
      }
    }
    for (Int i = 0; i < rows; ++i) {
      float* cells = state + i * width + column;
      LITCACHE_UNROLL
      for (int c = 0; c < Vectors; ++c) {
        Vec cell = load(cells + c * kLanes, n);
        LITCACHE_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          cell = decay[t] * cell + tokens[t].key[i] * written[t][c];
          output[t][c] += tokens[t].query[i] * cell;
        }
        store(cells + c * kLanes, cell, n);
      }
    }
    LITCACHE_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      LITCACHE_UNROLL
      for (int c = 0; c < Vectors; ++c) store(tokens[t].output + column + c * kLanes, output[t][c], n);
    }
  }
};

}  // namespace litcache
