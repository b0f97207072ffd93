// Products with quantised weights, for every format of weight_formats.h.
//
// Beside integer codes, activations are rounded too, in groups of 32: to 16 bits beside 8-bit codes, where 8 would
// double the error, and to 8 bits beside narrower ones.
#pragma once

#include "blocks.h"
#include "streams.h"
#include "tile.h"

namespace litcache {

constexpr int kPanelVectors = kPanelRows / kLanes;

// One group of one row of activations.
template <class Input>
struct Group {
  float scale;
  union {                // for each part:
    float sums[2];       // of the codes, if the weights have a minimum
    int32_t starts[2];   // otherwise what cancels the weights' bias
  };
  Input codes[kGroup];
};

// Turns rows of floats into the groups that a format's product takes. `order`, if given, has for each stored column
// of the weight the column of x that it multiplies, or -1 for none.
struct PackRows {
  Matrix out, x, order;
  Int format;

  Plan plan() const { return {RowTasks(x).count()}; }

  void run(Int task, float*) const {
    Formats::with(format, [&](auto format) {
      using Block = StoredBlock<decltype(format)>;
      pack<typename Block::Sum::Input, Block::kParts>(task, Block::kHasMinimum, format.kCodes.bias);
    });
  }

 private:
  template <class Input, int Parts>
  __attribute__((noinline)) void pack(Int task, bool wants_sums, int bias) const {
    const RowTasks tasks(x);
    const Int groups = out.cols / sizeof(Group<Input>);
    for (Int r = tasks.begin(task); r < tasks.end(task); ++r) {
      auto* packed = reinterpret_cast<Group<Input>*>(out.row<uint8_t>(r));
      for (Int group = 0; group < groups; ++group) {
        float gathered[kGroup];
        const float* in = columns(x.row(r), group * kGroup, gathered);
        if constexpr (std::is_same_v<Input, float>) {
          packed[group].scale = 1;
          std::copy_n(in, kGroup, packed[group].codes);
        } else {
          round<Parts>(in, wants_sums, bias, packed[group]);
        }
      }
    }
  }

  LITCACHE_INLINE const float* columns(const float* row, Int first, float* gathered) const {
    if (!order && first + kGroup <= x.cols) return row + first;
    for (Int i = 0; i < kGroup; ++i) {
      const Int column = order ? order.row<Int>(0)[first + i] : first + i;
      gathered[i] = column >= 0 && column < x.cols ? row[column] : 0;
    }
    return gathered;
  }

  template <int Parts, class Input>
  static LITCACHE_INLINE void round(const float* in, bool wants_sums, int bias, Group<Input>& group) {
    constexpr float kTop = (1 << (8 * sizeof(Input) - 1)) - 1;
    Vec sizes{}, totals[Parts] = {};
    LITCACHE_UNROLL
    for (Int i = 0; i < kGroup; i += kLanes) sizes = max(max(load(in + i), -load(in + i)), sizes);
    const float peak = max_lanes(sizes), inverse = peak > 1e-30f ? kTop / peak : 0;
    Ints codes[kGroup / kLanes];
    LITCACHE_UNROLL
    for (Int i = 0; i < kGroup / kLanes; ++i) {
      const Vec code = load(in + i * kLanes) * inverse + kRounder - kRounder;
      codes[i] = __builtin_convertvector(code, Ints);
      totals[i * kLanes * Parts / kGroup] += code;
    }
    store_inputs(codes, group.codes);
    float scale = peak / kTop;
    LITCACHE_UNROLL
    for (int part = 0; part < Parts; ++part) {
      const float sum = sum_lanes(totals[part]);
      scale += sum * 0;  // keeps NaN, which comparisons lose
      if (wants_sums) group.sums[part] = sum;
      if (!wants_sums) group.starts[part] = sum == sum ? -bias * int32_t(sum) : 0;
    }
    group.scale = scale;
  }
};

// Adds to `totals` the products of one group of some rows of activations with that of a few vectors of weight rows.
template <class Block, int Rows, int Vectors>
LITCACHE_INLINE void add_group(const Block* blocks, int group, const uint8_t* inputs, Int stride, Vec (&totals)[Rows][Vectors]) {
  using Sum = typename Block::Sum;
  constexpr int kTurns = kGroup / Sum::kPerWord / Block::kParts;
  const auto input = [=](int r) { return reinterpret_cast<const Group<typename Sum::Input>*>(inputs + r * stride); };
  LITCACHE_UNROLL
  for (int part = 0; part < Block::kParts; ++part) {
    Sum sums[Rows][Vectors];
    LITCACHE_UNROLL
    for (int i = 0; i < Rows * Vectors * !Block::kHasMinimum; ++i) {
      sums[i / Vectors][i % Vectors].start_at(repeated(input(i / Vectors)->starts + part));
    }
    _Pragma("GCC unroll 16")
    for (int turn = 0; turn < kTurns; ++turn) {
      Ints codes[Vectors];
      LITCACHE_UNROLL
      for (int v = 0; v < Vectors; ++v) codes[v] = blocks[v].codes(group, part * kTurns + turn);
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const Ints word = Sum::inputs(input(r)->codes + part * kTurns * Sum::kPerWord, turn);
        LITCACHE_UNROLL
        for (int v = 0; v < Vectors; ++v) sums[r][v].add(turn, codes[v], word);
      }
    }
    LITCACHE_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Vec scale = blocks[v].scale(group * Block::kParts + part);
      const Vec minimum = blocks[v].minimum(group * Block::kParts + part);
      LITCACHE_UNROLL
      for (int r = 0; r < Rows; ++r) {
        Vec product = sums[r][v].value() * scale;
        if constexpr (Block::kHasMinimum) product -= minimum * input(r)->sums[part];
        totals[r][v] += product * input(r)->scale;
      }
    }
  }
}

// A row of x is its groups, and a row of `weight` is a panel's blocks.
struct PackedLinear {
  Matrix out, x, weight, bias;
  Int format;

  static constexpr Int kPanels = kRegisters == 32 ? 4 : 3, kLeastColumns = kPanels * kPanelRows;  // of a task
  // For few rows, blocks are decoded in registers as they stream by, once for each pass.
  static constexpr int kPassVectors = kLanes >= 8 ? kPanelVectors : 1;
  // For more, a chunk of the task's panels is unpacked once, and multiplied in tiles.
  static constexpr int kTileVectors = 2, kTileRows = kRegisters == 32 ? 6 : 4;
  static constexpr Int kColumns = kLeastColumns, kRowBlock = 512;
  static constexpr Int kUnpackedFloats = 8 * (kGroup + 4) * kColumns, kScratch = kUnpackedFloats + kRowBlock * kColumns;

  static Int weight_rows(Int outputs) { return ceil_div(outputs, kPanelRows); }
  Int tasks() const { return ceil_div(out.cols, kColumns); }
  bool reads_bands() const { return x.rows <= 2 && !prefers_one_stream(); }
  Plan plan() const { return {tasks(), kScratch, weight.data, (reads_bands() ? tasks() : weight.rows) * weight.stride}; }

  void run(Int task, float* scratch) const {
    Formats::with(format, [&](auto format) {
      using F = decltype(format);
      // With 16 registers, only the simplest formats can be decoded beside many sums.
      constexpr bool kIsSimple = std::is_same_v<F, Q4_0> || std::is_same_v<F, Q8_0>;
      constexpr int kPassRows = kLanes == 16 ? 8 : kLanes < 8 ? 1 : kIsSimple ? 4 : 2;
      if (x.rows > (kLanes == 8 && kIsSimple ? 2 : 1) * kPassRows) return many_rows(kUnpacker<F>, task, scratch);
      const Int passes = ceil_div(x.rows, kPassRows);
      with_count<kPassRows>(ceil_div(x.rows, passes), [&](auto rows) {
        few_rows(stream<StoredBlock<F>, rows>, rows, passes, task, scratch);
      });
    });
  }

 private:
  // One pass of some rows of x over a panel, or over a few that lie `band` bytes apart.
  struct Pass {
    const uint8_t *weights, *inputs;
    Int panels, band;
    Int lead, pace;  // it prefetches from `lead` bytes ahead, and at 1 / pace of the speed at which it reads
  };
  using Stream = void (*)(const PackedLinear&, const Pass&, float* sums);

  // As in `Linear`, a task for very few rows takes a panel from each of a few bands, unless one stream is faster.
  __attribute__((noinline)) void few_rows(Stream stream, Int rows, Int passes, Int task, float* sums) const {
    if (reads_bands()) {
      const Int panels = ceil_div(weight.rows - task, tasks());
      std::fill_n(sums, panels * rows * kPanelRows, 0.f);
      stream(*this, {weight.row<uint8_t>(task), x.row<uint8_t>(0), panels, tasks() * weight.stride, 0, 1}, sums);
      for (Int i = 0; i < panels; ++i) write(sums + i * rows * kPanelRows, 0, rows, (task + i * tasks()) * kPanelRows, kPanelRows);
      return;
    }
    for (Int panel = task * kPanels; panel < std::min((task + 1) * kPanels, weight.rows); ++panel) {
      for (Int pass = 0; pass < passes; ++pass) {
        const Int top = std::min(pass * rows, x.rows - rows);  // so two passes may share a row
        const Int lead = passes == 1 ? kStreamLead : weight.stride + pass * weight.stride / passes;
        std::fill_n(sums, rows * kPanelRows, 0.f);
        stream(*this, {weight.row<uint8_t>(panel), x.row<uint8_t>(top), 1, 0, lead, passes}, sums);
        write(sums, top, rows, panel * kPanelRows, kPanelRows);
      }
    }
  }

  template <class Block, int Rows>
  static void stream(const PackedLinear& self, const Pass& pass, float* sums) {
    constexpr Int kGroupBytes = sizeof(Group<typename Block::Sum::Input>), kShare = Block::kBytes / Block::kGroups;
    const uint8_t *bytes = pass.weights, *end = bytes + self.weight.cols, *inputs = pass.inputs;
    const Int stride = self.x.stride, panels = pass.panels, band = pass.band, step = kShare / pass.pace;
    uintptr_t ahead = uintptr_t(bytes) + std::max(pass.lead, Block::kBytes);
    for (; bytes < end; bytes += Block::kBytes, inputs += Block::kGroups * kGroupBytes, ahead += Block::kGroups * step) {
      for (Int i = 0; i < panels; ++i) {
        for (Int row = 0; row < kPanelRows; row += kPassVectors * kLanes) {
          Block blocks[kPassVectors];
          LITCACHE_UNROLL
          for (int v = 0; v < kPassVectors; ++v) blocks[v] = {bytes + i * band, row + v * kLanes};
          updating<Rows, kPassVectors>(sums + i * Rows * kPanelRows + row, kPanelRows, [&](auto& totals) __attribute__((always_inline)) {
            LITCACHE_UNROLL_IF_WIDE
            for (int group = 0; group < Block::kGroups; ++group) {
              prefetch<kShare>(ahead + i * band + group * step);
              add_group(blocks, group, inputs + group * kGroupBytes, stride, totals);
              if constexpr (Block::kGroups > 1) finish(totals);
            }
          });
        }
      }
    }
  }

  template <class Unpacked>
  __attribute__((noinline)) void many_rows(const Unpacker<Unpacked>& unpacker, Int task, float* scratch) const {
    constexpr Int kChunk = Unpacker<Unpacked>::kChunk, kGroupBytes = sizeof(Group<typename Unpacked::Sum::Input>);
    static_assert(kChunk * kColumns / kLanes * sizeof(Unpacked) <= kUnpackedFloats * sizeof(float));
    auto* chunk = reinterpret_cast<Unpacked*>(scratch);  // [tiles across][groups][vectors of a tile]
    float* sums = scratch + kUnpackedFloats;
    const Int first = task * kPanels, panels = std::min(kPanels, weight.rows - first);
    const Int groups = unpacker.groups_in(weight.cols), across = ceil_div(panels * kPanelVectors, kTileVectors);
    const Int turns = ceil_div(x.rows, kTileRows) * across * groups;
    Prefetcher ahead(weight.row<uint8_t>(first), panels * weight.stride, ceil_div(panels * weight.stride, turns));
    for (Int top = 0; top < x.rows; top += kRowBlock) {
      const Int rows = std::min(kRowBlock, x.rows - top), down = ceil_div(rows, kTileRows);
      std::fill_n(sums, rows * kColumns, 0.f);
      for (Int group = 0; group < groups; group += kChunk) {
        const Int count = std::min(kChunk, groups - group);
        for (Int v = 0; v < across * kTileVectors; ++v) {
          const Int panel = first + std::min(v / kPanelVectors, panels - 1);  // a tile that overhangs repeats the last
          Unpacked* place = chunk + v / kTileVectors * kChunk * kTileVectors + v % kTileVectors;
          unpacker.unpack(weight.row<uint8_t>(panel) + unpacker.offset_of(group), v % kPanelVectors * kLanes, count, place, kTileVectors);
        }
        for (Int i = 0, m = 0; i < down; ++i) {
          const Int height = i < rows - down * (rows / down) ? rows / down + 1 : rows / down;
          const uint8_t* inputs = x.row<uint8_t>(top + m) + group * kGroupBytes;
          for (Int j = 0; j < across; ++j) {
            with_count<kTileRows>(height, [&](auto height) {
              tile<height>(chunk + j * kChunk * kTileVectors, count, inputs, x.stride, sums + m * kColumns + j * kTileVectors * kLanes, ahead);
            });
          }
          m += height;
        }
      }
      write(sums, top, rows, first * kPanelRows, kColumns);
    }
  }

  template <int Rows, class Unpacked>
  static __attribute__((noinline)) void tile(const Unpacked* blocks, Int groups, const uint8_t* inputs, Int stride, float* sums, Prefetcher& prefetcher) {
    constexpr Int kGroupBytes = sizeof(Group<typename Unpacked::Sum::Input>);
    Prefetcher ahead = prefetcher;
    updating<Rows, kTileVectors>(sums, kColumns, [&](auto& totals) __attribute__((always_inline)) {
      for (Int group = 0; group < groups; ++group, blocks += kTileVectors, inputs += kGroupBytes) {
        ahead.advance();
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) prefetch<kGroupBytes>(uintptr_t(inputs) + (Rows + r) * stride);  // for the next tile
        add_group(blocks, 0, inputs, stride, totals);
      }
    });
    prefetcher = ahead;
  }

  // Calls body with some of the sums in registers.
  template <int Rows, int Vectors, class Body>
  static LITCACHE_INLINE void updating(float* sums, Int width, Body body) {
    Vec totals[Rows][Vectors];
    LITCACHE_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) totals[i / Vectors][i % Vectors] = load(sums + i / Vectors * width + i % Vectors * kLanes);
    body(totals);
    LITCACHE_UNROLL
    for (int i = 0; i < Rows * Vectors; ++i) store(sums + i / Vectors * width + i % Vectors * kLanes, totals[i / Vectors][i % Vectors]);
  }

  // From sums [rows, width] to their place in `out`, with the bias.
  void write(const float* sums, Int top, Int rows, Int column, Int width) const {
    const Int count = std::min(width, out.cols - column);
    for (Int r = 0; r < rows; ++r) scale(sums + r * width, 1.f, count, out.row(top + r) + column);
    if (bias) add_bias(out.row_range(top, rows), bias, column, count);
  }
};

}  // namespace litcache
