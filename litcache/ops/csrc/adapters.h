// What adapters add to a frozen model. Their weights are float32.
#pragma once

#include "softmax.h"
#include "tile.h"

namespace litcache {

// out += x @ weight, in place, for an x of few columns: the second half of a low-rank update.
struct AddProduct {
  Matrix out, x, weight;

  static constexpr Int kRows = 8 * kTileRows;

  Plan plan() const { return {ceil_div(out.rows, kRows)}; }

  void run(Int task, float*) const {
    const Int end = std::min(out.rows, (task + 1) * kRows), whole = out.cols / kLanes * kLanes;
    const float* columns = weight.row(0);
    Prefetcher idle(columns, 0, 0);
    for (Int m = task * kRows; m < end; m += kTileRows) {
      const Int rows = std::min<Int>(kTileRows, end - m);
      const Product product{out.row(m), out.stride, x.row(m), x.stride, weight.stride, x.cols, true};
      multiply(product, rows, whole / kLanes, [=](Int i) { return columns + i * kLanes; }, idle);
      for (Int r = m; whole < out.cols && r < m + rows; ++r) {
        for (Int k = 0; k < x.cols; ++k) {
          add_scaled(weight.row(k) + whole, x.row(r)[k], out.cols - whole, out.row(r) + whole);
        }
      }
    }
  }
};

// Several LoRAs in one step, in place: row r of `out` gets the updates in row choices[r] of `bank`. An x of integers
// holds an embedding's indices.
//
// Rows that chose the same adapter are taken a few together, so its weights are read once for them. There is a task
// for each row, and the first row of each such group does the work of all.
struct AdaptRows {
  Matrix out, x, choices, bank;
  Int inputs;

  // See `LowRankUpdate` in low_rank.py. One of rank 0 only fills its row of the bank.
  struct Update {
    const float *down, *up, *gains, *shifts;
    Int start, size, rank;
    double scale;
  };

  static constexpr int kGroup = kRegisters == 32 ? 4 : 2, kRanks = 4;
  static constexpr Int kBlock = 64;  // rows among which a group is sought

  Plan plan() const { return {out.rows}; }

  void run(Int first, float*) const {
    const Int* chosen = choices.row<Int>(0);
    const Int begin = first / kBlock * kBlock, end = std::min(out.rows, begin + kBlock);
    if (std::count(chosen + begin, chosen + first, chosen[first]) % kGroup != 0) return;
    Int rows[kGroup], count = 0;
    for (Int r = first; r < end && count < kGroup; ++r) {
      if (chosen[r] == chosen[first]) rows[count++] = r;
    }
    const Int* row = bank.row<Int>(chosen[first]);
    for (Int i = 0; i < bank.cols; i += sizeof(Update) / sizeof(Int)) {
      with_count<kGroup>(count, [&](auto group) { apply<group>(read_as<Update>(row + i), rows); });
    }
  }

 private:
  template <int Rows>
  void apply(const Update& u, const Int* rows) const {
    Int k = 0;
    for (; k + kRanks <= u.rank; k += kRanks) add_ranks<Rows, kRanks>(u, k, rows);
    for (; k < u.rank; ++k) add_ranks<Rows, 1>(u, k, rows);
    for (int r = 0; u.gains && r < Rows; ++r) {
      float* y = out.row(rows[r]) + u.start;
      for_vectors(u.size, [&](Int i, auto n) {
        store(y + i, load(y + i, n) * load(u.gains + i, n) + load(u.shifts + i, n), n);
      });
    }
  }

  // Adds what `Ranks` rows of A and of B give. The weights come from memory, so the next rows are prefetched.
  template <int Rows, int Ranks>
  LITCACHE_INLINE void add_ranks(const Update& u, Int k, const Int* rows) const {
    constexpr int kTurnBytes = Ranks * kLanes * sizeof(float);
    const float *down = u.down + k * inputs, *up = u.up + k * u.size;
    float narrow[Rows][Ranks];
    if (x.dtype == DType::i64) {
      for (int r = 0; r < Rows; ++r) {
        const Int index = std::clamp<Int>(*x.row<Int>(rows[r]), 0, inputs - 1);
        for (int j = 0; j < Ranks; ++j) narrow[r][j] = down[j * inputs + index] * float(u.scale);
      }
    } else {
      const float* in[Rows];
      for (int r = 0; r < Rows; ++r) in[r] = x.row(rows[r]);
      Vec sums[Rows][Ranks] = {};
      Prefetcher ahead(down, Ranks * inputs * sizeof(float), kTurnBytes);
      for_vectors(inputs, [&](Int i, auto n) __attribute__((always_inline)) {
        ahead.advance<kTurnBytes>();
        LITCACHE_UNROLL
        for (int j = 0; j < Ranks; ++j) {
          const Vec weights = load(down + j * inputs + i, n);
          LITCACHE_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r][j] += weights * load(in[r] + i, n);
        }
      });
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        LITCACHE_UNROLL
        for (int j = 0; j < Ranks; ++j) narrow[r][j] = sum_lanes(sums[r][j]) * float(u.scale);
      }
    }

    float* y[Rows];
    for (int r = 0; r < Rows; ++r) y[r] = out.row(rows[r]) + u.start;
    const Int size = u.size;
    Prefetcher ahead(up, Ranks * size * sizeof(float), kTurnBytes);
    for_vectors(size, [&](Int i, auto n) __attribute__((always_inline)) {
      ahead.advance<kTurnBytes>();
      Vec weights[Ranks];
      LITCACHE_UNROLL
      for (int j = 0; j < Ranks; ++j) weights[j] = load(up + j * size + i, n);
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Vec sum = load(y[r] + i, n);
        LITCACHE_UNROLL
        for (int j = 0; j < Ranks; ++j) sum += weights[j] * narrow[r][j];
        store(y[r] + i, sum, n);
      }
    });
  }
};

// out = gains * (x + shifts), by column. The shifts are optional.
struct Affine {
  Matrix out, x, gains, shifts;

  void row(Int r, float*) const {
    for_vectors(out.cols, [&](Int i, auto n) {
      const Vec in = load(x.row(r) + i, n);
      store(out.row(r) + i, load(gains.row(0) + i, n) * (shifts ? in + load(shifts.row(0) + i, n) : in), n);
    });
  }
};

// Unmasked attention to a few keys that are in no cache. A row of `keys` or `values` is one position's heads.
struct PrefixAttention {
  Matrix out, q, keys, values;
  Int head_size;
  double score_scale;

  Int width() const { return round_up(keys.rows, kLanes); }
  Plan plan() const { return {out.rows, width()}; }

  void run(Int r, float* weights) const {
    for (Int first = 0; first < out.cols; first += head_size) {
      const Int shared = first / head_size / (q.cols / keys.cols) * head_size;
      for (Int p = 0; p < keys.rows; ++p) {
        weights[p] = dot(q.row(r) + first, keys.row(p) + shared, head_size) * score_scale;
      }
      float* y = out.row(r) + first;
      std::fill_n(y, head_size, 0.f);
      Softmax softmax;
      softmax.reweigh(weights, width(), 0, keys.rows, y, head_size);
      for (Int p = 0; p < keys.rows; ++p) add_scaled(values.row(p) + shared, weights[p], head_size, y);
      softmax.finish(y, head_size, y);
    }
  }
};

}  // namespace litcache
