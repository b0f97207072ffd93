// bfloat16 weights in 12 bits, with the same values. ops/lossless.py has the idea.
//
// A panel of 16 rows has its blocks of eight columns, then a scale for each row, and then its exceptions.
#pragma once

#include <vector>

#include "linear.h"
#include "weight_formats.h"

namespace litcache {

// The codes of eight columns of a panel. Each row has three words, and is one lane of a vector.
//
// A code is a weight divided by its row's scale: a bfloat16 whose exponent has 0111 as its high bits. Those four bits
// need not be stored. So the three words hold six codes, and in the 24 bits that are left free, two more.
struct LosslessBlock {
  static constexpr int kColumns = 8;
  static constexpr uint32_t kKept = 0x87ff87ff, kImplied = 0x38003800;
  static constexpr uint32_t kLeastExponent = 112, kTopExponent = 127;
  static constexpr float kLeastCode = 0x1p-15f;

  uint32_t words[3][kPanelRows];

  // The codes of columns 2 * index and 2 * index + 1, for a vector of rows.
  LITCACHE_INLINE Bits pair(int index, Int row) const {
    if (index < 3) return (word(index, row) & kKept) | kImplied;
    const Bits low = (word(0, row) >> 11 & 0x000f000f) | (word(1, row) >> 7 & 0x00f000f0);
    return low | (word(2, row) >> 3 & 0x07000700) | (word(2, row) << 1 & 0x80008000) | kImplied;
  }

  LITCACHE_INLINE Vec codes(int column, Int row) const {
    const Bits both = pair(column / 2, row);
    return Vec(column % 2 ? both & 0xffff0000 : both << 16);
  }

  // The reverse of `codes`, for all columns.
  void set(const Vec* codes, Int row) {
    const auto joined = [=](int index) { return (Bits(codes[2 * index]) >> 16 | Bits(codes[2 * index + 1])) & kKept; };
    const Bits last = joined(3);
    const Bits spread[] = {(last & 0x000f000f) << 11, (last & 0x00f000f0) << 7,
                           (last & 0x07000700) << 3 | (last & 0x80008000) >> 1};
    for (int index = 0; index < 3; ++index) {
      const Bits word = joined(index) | spread[index];
      std::memcpy(words[index] + row, &word, sizeof word);
    }
  }

 private:
  LITCACHE_INLINE Bits word(int index, Int row) const { return read_as<Bits>(words[index] + row); }
};

// A weight that is too small for its row's codes, or zero. In its block, kLeastCode stands in its place.
struct Exception {
  static constexpr uint16_t kNone = 0xffff;  // the `row` of each unused place at the end of a list

  uint32_t column;
  uint16_t row;
  BF16 bits;

  float value() const { return as_float(bits); }
  static float as_float(BF16 number) {
    const uint32_t wide = uint32_t(number.bits) << 16;
    return read_as<float>(&wide);
  }
};

// The parts of one panel in a matrix of them.
struct LosslessPanel {
  LosslessBlock* blocks;
  BF16* scales;  // powers of two, or zero for a row of zeros
  Exception *exceptions, *end;

  LosslessPanel(const Matrix& panels, Int index, Int columns)
      : blocks(reinterpret_cast<LosslessBlock*>(panels.row<uint8_t>(index))),
        scales(reinterpret_cast<BF16*>(blocks + columns / LosslessBlock::kColumns)),
        exceptions(reinterpret_cast<Exception*>(scales + kPanelRows)),
        end(reinterpret_cast<Exception*>(panels.row<uint8_t>(index) + panels.cols)) {}

  template <class Body>
  LITCACHE_INLINE void for_exceptions(Body body) const {
    for (const Exception* each = exceptions; each < end && each->row != Exception::kNone; ++each) body(*each);
  }

  // Decodes `count` columns from `first` on, which must be whole blocks, for the kLanes rows from `row` on.
  // Each column is one vector in `out`, and those are `stride` floats apart.
  void widen(Int row, Int first, Int count, float* out, Int stride) const {
    const Vec scale = load(scales + row);
    for (Int done = 0; done < count; done += LosslessBlock::kColumns) {
      const LosslessBlock block = blocks[(first + done) / LosslessBlock::kColumns];
      LITCACHE_UNROLL
      for (int i = 0; i < LosslessBlock::kColumns; ++i) store(out + (done + i) * stride, block.codes(i, row) * scale);
    }
    for_exceptions([&](const Exception& each) {
      const Int lane = each.row - row, column = each.column - first;
      if (0 <= lane && lane < kLanes && 0 <= column && column < count) out[column * stride + lane] = each.value();
    });
  }
};

// Encodes one row of finite bfloat16 weights. The exponent of its largest decides its scale.
struct LosslessRow {
  const BF16* weights;
  Int columns;
  uint32_t top = 0;  // the exponent of its scale

  LosslessRow(const Matrix& weight, Int row) : weights(weight.row<BF16>(row)), columns(weight.cols) {
    Vec sizes{};  // as whole numbers, since subnormal floats may be flushed to zero
    for (Int i = 0; i < columns; i += kLanes) {
      sizes = max(sizes, __builtin_convertvector(Ints(Bits(load(weights + i)) << 1 >> 17), Vec));
    }
    const auto largest = uint32_t(max_lanes(sizes));
    if (largest) top = std::max(largest >> 7, 1 + kRange);
  }

  Vec codes(Int column) const {
    const Bits bits = Bits(load(weights + column));
    if (top == 0) return Vec(bits);  // only the signs matter
    return is_exception(bits) ? splat(LosslessBlock::kLeastCode)
                              : Vec(bits + ((LosslessBlock::kTopExponent - top) << 23));
  }

  // Calls body with the column of each exception.
  template <class Body>
  void for_exceptions(Body body) const {
    for (Int i = 0; top && i < columns; i += kLanes) {
      const Vec found = is_exception(Bits(load(weights + i))) ? splat(1) : Vec{};
      if (max_lanes(found) == 0) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (found[lane] != 0) body(i + lane);
      }
    }
  }

 private:
  static constexpr uint32_t kRange = LosslessBlock::kTopExponent - LosslessBlock::kLeastExponent;

  Ints is_exception(Bits bits) const { return (bits >> 23 & 0xff) < top - kRange; }
};

// How many exceptions each panel of `weight` would have.
struct CountExceptions {
  Matrix counts, weight;

  Plan plan() const { return {counts.cols}; }

  void run(Int panel, float*) const {
    Int count = 0;
    for (Int row = panel * kPanelRows; row < (panel + 1) * kPanelRows; ++row) {
      LosslessRow(weight, row).for_exceptions([&](Int) { ++count; });
    }
    counts.row<Int>(0)[panel] = count;
  }
};

// Encodes `weight` as panels. Size them by `CountExceptions`: an exception that finds no room is lost.
struct EncodeLossless {
  Matrix out, weight;

  Plan plan() const { return {out.rows}; }

  void run(Int index, float*) const {
    const LosslessPanel panel(out, index, weight.cols);
    std::fill(panel.exceptions, panel.end, Exception{0, Exception::kNone, {}});
    Exception* next = panel.exceptions;
    for (Int first = 0; first < kPanelRows; first += kLanes) {
      std::vector<LosslessRow> rows;
      for (Int row = first; row < first + kLanes; ++row) {
        const LosslessRow& own = rows.emplace_back(weight, index * kPanelRows + row);
        panel.scales[row].bits = own.top << 7;
        own.for_exceptions([&](Int column) {
          if (next < panel.end) *next++ = {uint32_t(column), uint16_t(row), own.weights[column]};
        });
      }
      set_codes(rows.data(), first, panel.blocks);
    }
  }

 private:
  void set_codes(const LosslessRow* rows, Int first, LosslessBlock* blocks) const {
    constexpr Int kAtOnce = std::max(kLanes, LosslessBlock::kColumns);
    for (Int column = 0; column < weight.cols; column += kAtOnce) {
      Vec squares[kAtOnce / kLanes][kLanes];
      for (Int square = 0; square < kAtOnce / kLanes; ++square) {
        for (int i = 0; i < kLanes; ++i) squares[square][i] = rows[i].codes(column + square * kLanes);
        transpose(squares[square]);
      }
      const Vec* columns = reinterpret_cast<const Vec*>(squares);
      for (Int i = 0; i < kAtOnce; i += LosslessBlock::kColumns) blocks++->set(columns + i, first);
    }
  }
};

// Decodes the rows that `indices` names. An index out of range gives NaN.
struct LosslessLookup {
  Matrix out, table, indices;
  Int rows;

  Plan plan() const { return {out.rows, out.cols * kLanes}; }

  void run(Int r, float* columns) const {
    const Int index = indices.row<Int>(0)[r], lane = index % kLanes;
    if (index < 0 || index >= rows) return std::fill(out.row(r), out.row(r) + out.cols, NAN);
    LosslessPanel(table, index / kPanelRows, out.cols).widen(index % kPanelRows - lane, 0, out.cols, columns, kLanes);
    for (Int i = 0; i < out.cols; ++i) out.row(r)[i] = columns[i * kLanes + lane];
  }
};

// Panels as floats, transposed: `out` has a row for each column of the matrix.
struct WidenLossless {
  Matrix out, panels;

  Plan plan() const { return {panels.rows}; }

  void run(Int index, float*) const {
    const LosslessPanel panel(panels, index, out.rows);
    for (Int row = 0; row < kPanelRows; row += kLanes) {
      panel.widen(row, 0, out.rows, out.row(0) + index * kPanelRows + row, out.stride);
    }
  }
};

// As `Linear`, but a row of `weight` is a panel.
struct LosslessLinear : Linear {
  // Unlike in `Linear`, every task has the same number of columns, and so of panels.
  static constexpr Int kLeastColumns = kColumns, kPanels = kColumns / kPanelRows;

  static Int weight_rows(Int outputs) { return ceil_div(outputs, kPanelRows); }
  Int tasks() const { return ceil_div(out.cols, kColumns); }
  Plan plan() const { return {tasks(), kScratch, weight.data, weight.rows * weight.stride}; }

  void run(Int task, float* scratch) const {
    const Int first = task * kColumns, count = std::min(kColumns, out.cols - first);
    if (x.rows > kFewRows) {
      many_rows(first, count, scratch);
    } else {
      for (Int panel = task * kPanels; panel * kPanelRows < first + count; ++panel) few_rows(panel, kStreamLead);
    }
    if (bias) add_bias(out, bias, first, count);
  }

  // One panel's outputs, without the bias. Blocks are decoded in registers, once for each pass over some rows of x.
  void few_rows(Int panel, Int lead) const {
    const Int passes = ceil_div(x.rows, kPassRows), rows = ceil_div(x.rows, passes);
    Prefetcher ahead(weight.row<uint8_t>(panel), passes == 1 ? lead : weight.stride, sizeof(LosslessBlock) / passes);
    for (Int top = 0; top < x.rows; top += rows) {
      with_count<kPassRows>(std::min(rows, x.rows - top), [&](auto count) { pass<count>(panel, top, ahead); });
    }
  }

 private:
  // Each row of x has four running sums, which hides the latency of an addition. They are added up in the same order
  // for any number of rows, which screening.h relies on.
  static constexpr int kVectors = kPanelRows / kLanes, kChains = 4 / kVectors, kPassRows = kRegisters / 8;

  // Multiplies one panel by the rows of x from `top` on. Exceptions count as kLeastCode, and are put right at the end.
  template <int Rows>
  __attribute__((noinline)) void pass(Int index, Int top, Prefetcher& prefetcher) const {
    const LosslessPanel panel(weight, index, x.cols);
    const float* in = x.row(top);
    const Int stride = x.stride;
    Vec sums[Rows][kChains * kVectors] = {};
    uintptr_t ahead = prefetcher.address;
    const Int step = prefetcher.step;
    for (const LosslessBlock *block = panel.blocks, *end = block + x.cols / block->kColumns; block < end; ++block) {
      prefetch<sizeof *block>(ahead);
      LITCACHE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        LITCACHE_UNROLL
        for (int column = 0; column < block->kColumns; ++column) {
          const Vec codes = block->codes(column, v * kLanes);
          LITCACHE_UNROLL
          for (int r = 0; r < Rows; ++r) sums[r][column % kChains * kVectors + v] += codes * in[r * stride + column];
        }
      }
      ahead += step;
      in += block->kColumns;
    }
    prefetch<sizeof(LosslessBlock)>(ahead);  // for what follows the blocks
    prefetcher.address = ahead;

    float totals[Rows][kPanelRows];
    LITCACHE_UNROLL
    for (int i = 0; i < Rows * kVectors; ++i) {
      const int r = i / kVectors, v = i % kVectors;
      Vec total{};
      LITCACHE_UNROLL
      for (int chain = 0; chain < kChains; ++chain) total += sums[r][chain * kVectors + v];
      store(totals[r] + v * kLanes, total * load(panel.scales + v * kLanes));
    }
    panel.for_exceptions([&](const Exception& each) {
      const float missing = each.value() - LosslessBlock::kLeastCode * Exception::as_float(panel.scales[each.row]);
      for (int r = 0; r < Rows; ++r) totals[r][each.row] += missing * x.row(top + r)[each.column];
    });
    const Int first = index * kPanelRows;
    for (int r = 0; r < Rows; ++r) {
      std::copy_n(totals[r], std::min(kPanelRows, out.cols - first), out.row(top + r) + first);
    }
  }

  // As `Linear::blocked`. Lanes are rows already, so nothing is transposed.
  void many_rows(Int first, Int count, float* packed) const {
    const Int block_depth = round_up(ceil_div(x.cols, ceil_div(x.cols, kDepth)), kPanelRows);
    const Int turns = ceil_div(x.rows, kTileRows) * (kColumns / kTileWidth) * x.cols, bytes = kPanels * weight.stride;
    Prefetcher ahead(weight.row<uint8_t>(first / kPanelRows), bytes, ceil_div(bytes, turns));
    for (Int k = 0; k < x.cols; k += block_depth) {
      const Int depth = std::min(block_depth, x.cols - k);
      for (Int n = 0; n < count; n += kLanes) {
        const LosslessPanel panel(weight, (first + n) / kPanelRows, x.cols);
        panel.widen(n % kPanelRows, k, depth, packed + n / kTileWidth * kDepth * kTileWidth + n % kTileWidth,
                    kTileWidth);
      }
      multiply_packed(first, count, k, depth, packed, ahead);
    }
  }
};

}  // namespace litcache
