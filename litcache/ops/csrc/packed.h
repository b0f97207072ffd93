// Products with quantised weights, in integers. packed.py describes the blocks.
//
// Activations are rounded too, in the same groups: to 16 bits beside 8-bit weights, where 8 would double the error and
// be no faster without VNNI, and to 8 bits beside 4-bit weights.
#pragma once

#include "integers.h"
#include "streams.h"
#include "tile.h"

namespace litcache {

constexpr Int kPanelRows = 16, kGroup = 32;
constexpr int kPanelVectors = kPanelRows / kLanes;

template <int Width>
struct Block {
  static constexpr Int kChunkColumns = Width == 8 ? 2 : 8, kChunks = kGroup / kChunkColumns;

  F16 scales[kPanelRows];
  uint8_t codes[kChunks][kPanelRows][kChunkColumns * Width / 8];

  // Columns must be set in order.
  void set(Int row, Int column, int value) {
    if constexpr (Width == 8) {
      codes[column / 2][row][column % 2] = value;
    } else {
      uint8_t& byte = codes[column / 8][row][column % 4];
      byte = column & 4 ? byte | (value + 8) << 4 : value + 8;
    }
  }
};

// One group of one row of activations.
template <int Width>
struct Group {
  using Code = std::conditional_t<Width == 8, int16_t, int8_t>;

  float scale;
  int32_t start;  // of the sums: it cancels the 8 that each 4-bit code is above its value
  Code codes[kGroup];
};

// For each group of each row, tries the largest weight at each of `peaks`, and keeps the scale that fits best.
template <int Width>
struct QuantizeWeights {
  Matrix out, weight, peaks;

  Plan plan() const { return {out.rows}; }

  void run(Int panel, float*) const {
    with_type(weight.dtype, [&](auto type) {
      for (Int group = 0; group < weight.cols / kGroup; ++group) {
        for (Int row = 0; row < kPanelRows; row += kLanes) {
          Vec columns[kGroup / kLanes][kLanes];
          for (Int c = 0; c < kGroup / kLanes; ++c) {
            for (Int i = 0; i < kLanes; ++i) {
              columns[c][i] = load(weight.row<decltype(type)>(panel * kPanelRows + row + i) + group * kGroup + c * kLanes);
            }
            transpose(columns[c]);
          }
          fit(columns, reinterpret_cast<Block<Width>*>(out.row<uint8_t>(panel))[group], row);
        }
      }
    });
  }

 private:
  static LITCACHE_INLINE Vec rounded(Vec x) {
    constexpr float kTop = 1 << (Width - 1);
    return -max(-max(x, splat(-kTop)), splat(1 - kTop)) + kRounder - kRounder;
  }

  static Vec as_stored(Vec scales, F16* stored) {
    for (int i = 0; i < kLanes; ++i) narrow(scales[i], stored + i);
    return load(stored);
  }

  // Each lane is a row.
  void fit(const Vec (&columns)[kGroup / kLanes][kLanes], Block<Width>& block, Int row) const {
    const auto w = [&](Int k) { return columns[k / kLanes][k % kLanes]; };
    Vec extreme{}, poison{}, best{}, most = splat(-INFINITY);
    for (Int k = 0; k < kGroup; ++k) extreme = w(k) * w(k) > extreme * extreme ? w(k) : extreme, poison += w(k) * 0.f;
    for (Int i = 0; i < peaks.cols; ++i) {
      const Vec inverse = extreme == 0.f ? Vec{} : peaks.row(0)[i] / extreme;
      Vec overlap{}, squares{};
      for (Int k = 0; k < kGroup; ++k) {
        const Vec code = rounded(w(k) * inverse);
        overlap += code * w(k), squares += code * code;
      }
      const Vec scale = as_stored(overlap / max(squares, splat(1)), block.scales + row);
      const Vec explained = scale * (2.f * overlap - scale * squares);
      best = explained > most ? scale : best, most = max(explained, most);
    }
    as_stored(best + poison, block.scales + row);
    const Vec inverse = best == 0.f ? Vec{} : 1.f / best;
    for (Int k = 0; k < kGroup; ++k) {
      const Ints codes = __builtin_convertvector(rounded(w(k) * inverse), Ints);
      for (int i = 0; i < kLanes; ++i) block.set(row + i, k, codes[i]);
    }
  }
};

template <int Width>
struct QuantizeRows {
  Matrix out, x;

  void row(Int r, float*) const {
    using Code = typename Group<Width>::Code;
    constexpr float kTop = (1 << (8 * sizeof(Code) - 1)) - 1;
    auto* group = reinterpret_cast<Group<Width>*>(out.row<uint8_t>(r));
    for (Int first = 0; first < x.cols; first += kGroup, ++group) {
      float padded[kGroup];
      const float* in = x.row(r) + first;
      if (first + kGroup > x.cols) std::fill(std::copy(in, in + x.cols - first, padded), padded + kGroup, 0.f), in = padded;
      Vec sizes{}, total{};
      LITCACHE_UNROLL
      for (Int i = 0; i < kGroup; i += kLanes) sizes = max(max(load(in + i), -load(in + i)), sizes);
      const float peak = max_lanes(sizes), inverse = peak > 1e-30f ? kTop / peak : 0;
      Ints codes[kGroup / kLanes];
      LITCACHE_UNROLL
      for (Int i = 0; i < kGroup / kLanes; ++i) {
        const Vec code = load(in + i * kLanes) * inverse + kRounder - kRounder;
        codes[i] = __builtin_convertvector(code, Ints), total += code;
      }
      store_narrowed(codes, group->codes);
      const float sum = sum_lanes(total);
      group->scale = peak / kTop + sum * 0;  // keeps NaN, which comparisons lose
      group->start = Width == 4 && sum == sum ? byte_sums_start(-8 * int32_t(sum)) : 0;
    }
  }
};

// Embeddings always have 8 bits.
struct PackedLookup {
  Matrix out, table, indices;
  Int rows;

  void row(Int r, float*) const {
    const Int index = indices.row<Int>(0)[r];
    if (index < 0 || index >= rows) return std::fill(out.row(r), out.row(r) + out.cols, NAN);
    const auto* block = reinterpret_cast<const Block<8>*>(table.row<uint8_t>(index / kPanelRows));
    for (Int first = 0; first < out.cols; first += kGroup, ++block) {
      const float scale = load(block->scales + index % kPanelRows, 1)[0];
      for (Int k = 0; k < std::min(kGroup, out.cols - first); ++k) {
        out.row(r)[first + k] = scale * int8_t(block->codes[k / 2][index % kPanelRows][k % 2]);
      }
    }
  }
};

// A row of x is its groups, and a row of `weight` is a panel's blocks.
template <int Width>
struct PackedLinear {
  Matrix out, x, weight, bias;

  static constexpr int kRows = std::min(8, kRegisters / 2 / kPanelVectors), kOnePass = 2;
  static constexpr Int kBands = 3, kLeastColumns = kBands * kPanelRows, kScratch = kRows * kLeastColumns;

  static Int weight_rows(Int outputs) { return ceil_div(outputs, kPanelRows); }
  Int tasks() const { return ceil_div(out.cols, kLeastColumns); }
  Plan plan() const { return {tasks(), kScratch}; }

  // As in `Linear`: very few rows take a panel from each of a few bands, and more take adjacent panels and prefetch.
  void run(Int task, float* sums) const {
    if (x.rows <= kOnePass && prefers_one_stream()) {
      for (Int panel = task * kBands; panel < std::min((task + 1) * kBands, weight.rows); ++panel) {
        with_count<kOnePass>(x.rows, [&](auto rows) { tile<rows>(0, panel, 1, 1, sums, NoPrefetcher{}); });
      }
      return;
    }
    if (x.rows <= kOnePass) {
      const Int panels = ceil_div(weight.rows - task, tasks());
      return with_count<kOnePass>(x.rows, [&](auto rows) { tile<rows>(0, task, tasks(), panels, sums, NoPrefetcher{}); });
    }
    const Int passes = ceil_div(x.rows, kRows), first = task * kBands, panels = std::min(kBands, weight.rows - first);
    Prefetcher ahead(weight.row<uint8_t>(first), panels * weight.stride, ceil_div(sizeof(Block<Width>), passes));
    for (Int pass = 0; pass < passes; ++pass) {
      const Int m = pass * x.rows / passes;
      with_count<kRows>((pass + 1) * x.rows / passes - m, [&](auto rows) { tile<rows>(m, first, 1, panels, sums, ahead); });
    }
  }

 private:
  template <int Rows, class Ahead>
  __attribute__((noinline)) void tile(Int m, Int first, Int spacing, Int panels, float* sums, Ahead&& prefetcher) const {
    const auto* blocks = reinterpret_cast<const Block<Width>*>(weight.row<uint8_t>(first));
    const Int groups = weight.cols / sizeof *blocks, stride = x.stride;
    const uint8_t* inputs = x.row<uint8_t>(m);
    auto ahead = prefetcher;
    std::fill_n(sums, panels * Rows * kPanelRows, 0.f);
    for (Int group = 0; group < groups; ++group, inputs += sizeof(Group<Width>)) {
      for (Int i = 0; i < panels; ++i) {
        ahead.template advance<sizeof *blocks>();
        add_block<Rows>(blocks[i * spacing * groups + group], inputs, stride, sums + i * Rows * kPanelRows);
      }
    }
    prefetcher = ahead;
    for (Int i = 0; i < panels; ++i) {
      const Int n = (first + i * spacing) * kPanelRows, count = std::min(kPanelRows, out.cols - n);
      for (Int r = 0; r < Rows; ++r) scale(sums + (i * Rows + r) * kPanelRows, 1.f, count, out.row(m + r) + n);
      if (bias) add_bias(out.row_range(m, Rows), bias, n, count);
    }
  }

  template <int Rows>
  static LITCACHE_INLINE void add_block(const Block<Width>& block, const uint8_t* inputs, Int stride, float* sums) {
    const auto group = [=](int r) { return reinterpret_cast<const Group<Width>*>(inputs + r * stride); };
    Ints totals[Rows][kPanelVectors];
    LITCACHE_UNROLL
    for (int r = 0; r < Rows; ++r) {
      LITCACHE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) totals[r][v] = Width == 4 ? repeated(&group(r)->start) : Ints{};
    }
    LITCACHE_UNROLL
    for (int turn = 0; turn < (Width == 8 ? 16 : 8); ++turn) {
      Ints weights[kPanelVectors];
      LITCACHE_UNROLL
      for (int v = 0; v < kPanelVectors; ++v) {
        if constexpr (Width == 8) weights[v] = load_as_shorts(block.codes[turn][v * kLanes]);
        if constexpr (Width == 4) weights[v] = load_nibbles(block.codes[turn / 2][v * kLanes], turn % 2);
      }
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints codes = repeated(reinterpret_cast<const uint8_t*>(group(r)->codes) + 4 * turn);
        LITCACHE_UNROLL
        for (int v = 0; v < kPanelVectors; ++v) {
          totals[r][v] = Width == 8 ? add_short_products(totals[r][v], weights[v], codes)
                                    : add_byte_products(totals[r][v], weights[v], codes);
        }
      }
    }
    LITCACHE_UNROLL
    for (int v = 0; v < kPanelVectors; ++v) {
      const Vec scales = load(block.scales + v * kLanes);
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Vec total = __builtin_convertvector(Width == 8 ? totals[r][v] : byte_sums(totals[r][v]), Vec);
        float* sum = sums + r * kPanelRows + v * kLanes;
        store(sum, load(sum) + total * scales * group(r)->scale);
      }
    }
  }
};

}  // namespace litcache
