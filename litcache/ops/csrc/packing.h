// Making panels of quantised weights, and turning them into floats again. ops/packed.py describes panels.
#pragma once

#include "blocks.h"

namespace litcache {

// Puts rows of blocks, 16 at a time, into panels. `fields` has the offset, size and unit of each part of a block.
struct Interleave {
  Matrix out, rows, fields;
  Int block_bytes;

  Plan plan() const { return {out.rows}; }

  void run(Int panel, float*) const {
    uint8_t* to = out.row<uint8_t>(panel);
    for (Int block = 0; block < rows.cols; block += block_bytes) {
      for (Int i = 0; i < fields.rows; ++i) {
        const Int offset = fields.row<Int>(i)[0], size = fields.row<Int>(i)[1], unit = fields.row<Int>(i)[2];
        const uint8_t* from = rows.row<uint8_t>(panel * kPanelRows) + block + offset;
        (unit == 4 ? copy<4> : unit == 2 ? copy<2> : copy<1>)(from, rows.stride, size, to);
        to += size * kPanelRows;
      }
    }
  }

 private:
  template <int Unit>
  static void copy(const uint8_t* from, Int stride, Int size, uint8_t* to) {
    for (Int byte = 0; byte < size; byte += Unit) {
      LITCACHE_UNROLL
      for (Int row = 0; row < kPanelRows; ++row, to += Unit) std::memcpy(to, from + row * stride + byte, Unit);
    }
  }
};

// A panel's block of Q8_0 or Q4_0, for writing.
template <int Width>
struct RoundedBlock {
  static constexpr Int kUnit = Width == 8 ? 2 : 4, kRowBytes = kGroup * Width / 8;

  F16 scales[kPanelRows];
  uint8_t codes[kRowBytes / kUnit][kPanelRows][kUnit];

  // Columns must be set in order.
  void set(Int row, Int column, int value) {
    uint8_t& byte = codes[column % kRowBytes / kUnit][row][column % kUnit];
    if constexpr (Width == 8) byte = value;
    if constexpr (Width == 4) byte = column < kRowBytes ? value + 8 : byte | (value + 8) << 4;
  }
};

// And of Q5_0, which is Q4_0 with the fifth bits before the others.
template <>
struct RoundedBlock<5> {
  F16 scales[kPanelRows];
  uint32_t high[kPanelRows];
  uint8_t low[kGroup / 8][kPanelRows][4];

  void set(Int row, Int column, int value) {
    const uint32_t code = value + 16;
    uint8_t& byte = low[column % 16 / 4][row][column % 4];
    byte = column < 16 ? code & 15 : byte | code << 4;
    high[row] = (column ? high[row] : 0) | code >> 4 << column;
  }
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
              columns[c][i] =
                  load(weight.row<decltype(type)>(panel * kPanelRows + row + i) + group * kGroup + c * kLanes);
            }
            transpose(columns[c]);
          }
          fit(columns, reinterpret_cast<RoundedBlock<Width>*>(out.row<uint8_t>(panel))[group], row);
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
  void fit(const Vec (&columns)[kGroup / kLanes][kLanes], RoundedBlock<Width>& block, Int row) const {
    const auto w = [&](Int k) { return columns[k / kLanes][k % kLanes]; };
    Vec extreme{}, best{}, most = splat(-INFINITY);
    Vec poison{};  // NaN if any weight is not finite, which comparisons would lose
    for (Int k = 0; k < kGroup; ++k) {
      extreme = w(k) * w(k) > extreme * extreme ? w(k) : extreme;
      poison += w(k) * 0.f;
    }
    for (Int i = 0; i < peaks.cols; ++i) {
      const Vec inverse = extreme == 0.f ? Vec{} : peaks.row(0)[i] / extreme;
      Vec overlap{}, squares{};
      for (Int k = 0; k < kGroup; ++k) {
        const Vec code = rounded(w(k) * inverse);
        overlap += code * w(k);
        squares += code * code;
      }
      const Vec scale = as_stored(overlap / max(squares, splat(1)), block.scales + row);
      const Vec explained = scale * (2.f * overlap - scale * squares);  // what it takes off the squared error
      best = explained > most ? scale : best;
      most = max(explained, most);
    }
    as_stored(best + poison, block.scales + row);
    const Vec inverse = best == 0.f ? Vec{} : 1.f / best;
    for (Int k = 0; k < kGroup; ++k) {
      const Ints codes = __builtin_convertvector(rounded(w(k) * inverse), Ints);
      for (int i = 0; i < kLanes; ++i) block.set(row + i, k, codes[i]);
    }
  }
};

// Calls body(first column, block) with each group of one vector of a panel's rows.
template <class Unpacked, class Body>
void for_groups(const Unpacker<Unpacked>& unpacker, const uint8_t* panel, Int row, Int columns, Body body) {
  Unpacked chunk[kChunk];
  const Int groups = ceil_div(columns, kGroup);
  for (Int first = 0; first < groups; first += kChunk) {
    const Int count = std::min(kChunk, groups - first);
    unpacker.unpack(panel + unpacker.offset_of(first), row, count, chunk, 1);
    for (Int i = 0; i < count; ++i) body((first + i) * kGroup, chunk[i]);
  }
}

// Panels as floats. `out` has whole panels and groups.
struct Widen {
  Matrix out, panels;
  Int format;

  Plan plan() const { return {panels.rows * kPanelRows / kLanes}; }

  void run(Int task, float*) const {
    Formats::with(format, [&](auto format) { widen_rows(kUnpacker<decltype(format)>, task * kLanes); });
  }

 private:
  template <class Unpacked>
  __attribute__((noinline)) void widen_rows(const Unpacker<Unpacked>& unpacker, Int row) const {
    const uint8_t* panel = panels.row<uint8_t>(row / kPanelRows);
    for_groups(unpacker, panel, row % kPanelRows, out.cols, [&](Int first, const Unpacked& block) {
      for (int column = 0; column < kGroup; column += kLanes) {
        Vec square[kLanes];
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = block.weights(column + i, unpacker.bias);
        transpose(square);
        LITCACHE_UNROLL
        for (int i = 0; i < kLanes; ++i) store(out.row(row + i) + first + column, square[i]);
      }
    });
  }
};

struct PackedLookup {
  Matrix out, table, indices;
  Int rows, format;

  void row(Int r, float*) const {
    const Int index = indices.row<Int>(0)[r];
    if (index < 0 || index >= rows) return std::fill(out.row(r), out.row(r) + out.cols, NAN);
    Formats::with(format, [&](auto format) { widen_row(kUnpacker<decltype(format)>, index, out.row(r)); });
  }

 private:
  template <class Unpacked>
  __attribute__((noinline)) void widen_row(const Unpacker<Unpacked>& unpacker, Int index, float* values) const {
    const uint8_t* panel = table.row<uint8_t>(index / kPanelRows);
    const Int lane = index % kLanes;
    for_groups(unpacker, panel, index % kPanelRows - lane, out.cols, [&](Int first, const Unpacked& block) {
      for (Int i = 0; i < std::min(kGroup, out.cols - first); ++i) {
        values[first + i] = block.weights(i, unpacker.bias)[lane];
      }
    });
  }
};

}  // namespace litcache
