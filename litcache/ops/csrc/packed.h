// Products with quantised weights, for every format of weight_formats.h.
#pragma once

#include "groups.h"
#include "streams.h"
#include "tile.h"

namespace litcache {

constexpr int kPanelVectors = kPanelRows / kLanes;

// A row of x holds the `Group`s that `PackRows` has made, and a row of `weight` holds the blocks of one panel. A task
// takes a few panels.
//
// For few rows of x, blocks are decoded in registers as they stream by, once for each pass over the panel. That is
// `one_pass` where a vector is as wide as a panel, as in AVX-512, and `few_rows` elsewhere. For more rows, `many_rows`
// unpacks a chunk of the panels once, and multiplies it in tiles.
struct PackedLinear {
  Matrix out, x, weight, bias;
  Int format;

  static constexpr Int kPanels = kRegisters == 32 ? 4 : 3;
  static constexpr Int kColumns = kPanels * kPanelRows;  // of `out`, in a task
  static constexpr int kPassVectors = kLanes >= 8 ? kPanelVectors : 1;
  static constexpr Int kLead = 20000;       // bytes prefetched ahead; on Zen 5, 12,288 slows K-quants by a tenth
  static constexpr Int kPairedLead = 4800;  // the same for each of two bands
  static constexpr int kTileVectors = 2, kTileHeight = kRegisters == 32 ? 6 : 4;
  static constexpr Int kRowBlock = 512;  // rows whose sums are in the scratch space at once
  static constexpr Int kUnpackedFloats = kChunk * (kGroup + 4) * kColumns;  // at most, with scales and minimums

  // What `GroupedLinear` asks of a product.
  static constexpr Int kLeastColumns = kColumns, kScratch = kUnpackedFloats + kRowBlock * kColumns;
  static Int weight_rows(Int outputs) { return ceil_div(outputs, kPanelRows); }
  Int tasks() const { return ceil_div(out.cols, kColumns); }

  Plan plan() const {
    const Int first_band = std::min(tasks() * kPanels / bands(), weight.rows);
    return {tasks(), kScratch, weight.data, first_band * weight.stride};
  }

  void run(Int task, float* scratch) const {
    Formats::with(format, [&](auto format) {
      using F = decltype(format);
      constexpr int kPassRows = pass_rows<F>();
      const Int passes = ceil_div(x.rows, kPassRows);
      if (passes > most_passes<F>()) return many_rows(kUnpacker<F>, task, scratch);
      with_count<kPassRows>(ceil_div(x.rows, passes), [&](auto rows) {
        if constexpr (kPanelVectors == 1) {
          one_pass<StoredBlock<F>, rows>(task);
        } else {
          few_rows(stream<StoredBlock<F>, rows>, rows, passes, task, scratch);
        }
      });
    });
  }

 private:
  template <class F>
  static constexpr bool kIsCheapToDecode = std::is_same_v<F, Q4_0> || std::is_same_v<F, Q8_0>;

  // The most rows of x in one pass: their sums must fit in the registers that decoding leaves free.
  template <class F>
  static constexpr int pass_rows() {
    if (kLanes == 16) return 8;
    if (kLanes == 8) return kIsCheapToDecode<F> ? 4 : 2;
    return 1;
  }

  // With more passes than this, decoding the blocks in each costs more than unpacking them once.
  template <class F>
  static constexpr int most_passes() {
    return kLanes == 8 && kIsCheapToDecode<F> ? 2 : 1;
  }

  // For one or two rows of x, the weights are read as several bands at once: see streams.h. `bands_in_registers` is
  // their number in `one_pass`, and `bands` their number in whichever method runs.
  static constexpr int bands_in_registers(Int rows) { return rows <= 2 ? 2 : 1; }
  Int bands() const {
    if (kPanelVectors == 1) return bands_in_registers(x.rows);
    return x.rows <= 2 && !prefers_one_stream() ? kPanels : 1;
  }

  // Where a vector is a whole panel, the sums of all rows and bands stay in registers from the first block to the last.
  // It does as little as it can between two panels, since nothing is being prefetched meanwhile.
  template <class Block, int Rows>
  __attribute__((noinline)) void one_pass(Int task) const {
    constexpr int kBands = bands_in_registers(Rows), kEach = kPanels / kBands;
    constexpr Int kAhead = kBands == 1 ? kLead : kPairedLead, kShare = Block::kBytes / Block::kGroups;
    const Int spacing = tasks() * kEach, stride = x.stride;
    for (Int panel = task * kEach; panel < std::min((task + 1) * kEach, weight.rows); ++panel) {
      // The second band is `next` panels and `band` bytes further on. Once it has ended, the first is read twice.
      const Int next = panel + spacing < weight.rows ? spacing : 0;
      const Int band = next * weight.stride;
      const uint8_t *bytes = weight.row<uint8_t>(panel), *end = bytes + weight.cols, *inputs = x.row<uint8_t>(0);
      Vec totals[Rows][kBands] = {};
      for (; bytes < end; bytes += Block::kBytes, inputs += Block::kGroups * kGroupBytes<Block>) {
        Block blocks[kBands];
        LITCACHE_UNROLL
        for (int b = 0; b < kBands; ++b) blocks[b] = {opaque(bytes + b * band), 0};
        LITCACHE_UNROLL_IF_WIDE
        for (int group = 0; group < Block::kGroups; ++group) {
          LITCACHE_UNROLL
          for (int b = 0; b < kBands; ++b) prefetch<kShare>(uintptr_t(blocks[b].bytes) + kAhead + group * kShare);
          add_group(blocks, group, inputs + group * kGroupBytes<Block>, stride, totals);
          if constexpr (Block::kGroups > 1) finish(totals);
        }
      }
      LITCACHE_UNROLL
      for (int b = 0; b < kBands; ++b) {
        const Int column = (panel + b * next) * kPanelRows, count = std::min(kPanelRows, out.cols - column);
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) store(out.row(r) + column, totals[r][b], count);
        if (bias) add_bias(out, bias, column, count);
      }
    }
  }

  // One pass of some rows of x over a panel, or over a few that lie `band` bytes apart.
  struct Pass {
    const uint8_t *weights, *inputs;
    Int panels, band;
    Int lead, pace;  // it prefetches from `lead` bytes ahead, and at 1 / pace of the speed at which it reads
  };
  using Stream = void (*)(const PackedLinear&, const Pass&, float* sums);

  // Runs a task's passes. It takes the format's code as the function `stream`, so that it is compiled only once.
  __attribute__((noinline)) void few_rows(Stream stream, Int rows, Int passes, Int task, float* sums) const {
    if (bands() > 1) {
      const Int panels = ceil_div(weight.rows - task, tasks());
      std::fill_n(sums, panels * rows * kPanelRows, 0.f);
      stream(*this, {weight.row<uint8_t>(task), x.row<uint8_t>(0), panels, tasks() * weight.stride, 0, 1}, sums);
      for (Int i = 0; i < panels; ++i) {
        write(sums + i * rows * kPanelRows, 0, rows, (task + i * tasks()) * kPanelRows, kPanelRows);
      }
      return;
    }
    for (Int panel = task * kPanels; panel < std::min((task + 1) * kPanels, weight.rows); ++panel) {
      for (Int pass = 0; pass < passes; ++pass) {
        const Int top = std::min(pass * rows, x.rows - rows);  // so two passes may share a row
        // Of several passes, each prefetches its share of the next panel.
        const Int lead = passes == 1 ? kLead : weight.stride + pass * weight.stride / passes;
        std::fill_n(sums, rows * kPanelRows, 0.f);
        stream(*this, {weight.row<uint8_t>(panel), x.row<uint8_t>(top), 1, 0, lead, passes}, sums);
        write(sums, top, rows, panel * kPanelRows, kPanelRows);
      }
    }
  }

  // Adds the pass's products to `sums`, which is [panels][rows of x][rows of a panel].
  template <class Block, int Rows>
  static void stream(const PackedLinear& self, const Pass& pass, float* sums) {
    constexpr Int kShare = Block::kBytes / Block::kGroups;  // bytes of weights for each group
    const uint8_t *bytes = pass.weights, *end = bytes + self.weight.cols, *inputs = pass.inputs;
    const Int stride = self.x.stride, panels = pass.panels, band = pass.band, step = kShare / pass.pace;
    uintptr_t ahead = uintptr_t(bytes) + std::max(pass.lead, Block::kBytes);
    for (; bytes < end; bytes += Block::kBytes) {
      for (Int i = 0; i < panels; ++i) {
        for (Int row = 0; row < kPanelRows; row += kPassVectors * kLanes) {
          Block blocks[kPassVectors];
          LITCACHE_UNROLL
          for (int v = 0; v < kPassVectors; ++v) blocks[v] = {bytes + i * band, row + v * kLanes};
          float* own_sums = sums + i * Rows * kPanelRows + row;
          updating<Rows, kPassVectors>(own_sums, kPanelRows, [&](auto& totals) __attribute__((always_inline)) {
            LITCACHE_UNROLL_IF_WIDE
            for (int group = 0; group < Block::kGroups; ++group) {
              prefetch<kShare>(ahead + i * band + group * step);
              add_group(blocks, group, inputs + group * kGroupBytes<Block>, stride, totals);
              if constexpr (Block::kGroups > 1) finish(totals);
            }
          });
        }
      }
      inputs += Block::kGroups * kGroupBytes<Block>;
      ahead += Block::kGroups * step;
    }
  }

  template <class Unpacked>
  __attribute__((noinline)) void many_rows(const Unpacker<Unpacked>& unpacker, Int task, float* scratch) const {
    static_assert(kChunk * kColumns / kLanes * sizeof(Unpacked) <= kUnpackedFloats * sizeof(float));
    auto* chunk = reinterpret_cast<Unpacked*>(scratch);  // [tiles across][groups][vectors of a tile]
    float* sums = scratch + kUnpackedFloats;             // [rows of x][kColumns]
    const Int first = task * kPanels, panels = std::min(kPanels, weight.rows - first);
    const Int groups = unpacker.groups_in(weight.cols), across = ceil_div(panels * kPanelVectors, kTileVectors);
    // The next task's weights arrive during this one.
    const Int bytes = panels * weight.stride, turns = ceil_div(x.rows, kTileHeight) * across * groups;
    Prefetcher ahead(weight.row<uint8_t>(first), bytes, ceil_div(bytes, turns));
    for (Int top = 0; top < x.rows; top += kRowBlock) {
      const Int rows = std::min(kRowBlock, x.rows - top);
      std::fill_n(sums, rows * kColumns, 0.f);
      for (Int group = 0; group < groups; group += kChunk) {
        const Int count = std::min(kChunk, groups - group);
        for (Int v = 0; v < across * kTileVectors; ++v) {
          const Int panel = first + std::min(v / kPanelVectors, panels - 1);  // a tile that overhangs repeats the last
          const uint8_t* stored = weight.row<uint8_t>(panel) + unpacker.offset_of(group);
          Unpacked* place = chunk + v / kTileVectors * kChunk * kTileVectors + v % kTileVectors;
          unpacker.unpack(stored, v % kPanelVectors * kLanes, count, place, kTileVectors);
        }
        const uint8_t* inputs = x.row<uint8_t>(top) + group * kGroupBytes<Unpacked>;
        multiply_chunk(chunk, across, count, inputs, rows, sums, ahead);
      }
      write(sums, top, rows, first * kPanelRows, kColumns);
    }
  }

  // Adds the products of one unpacked chunk to `sums`, in a grid of tiles that is `across` wide.
  // The tiles have nearly equal heights, since a low one would leave the processor idle.
  template <class Unpacked>
  LITCACHE_INLINE void multiply_chunk(const Unpacked* chunk, Int across, Int groups, const uint8_t* inputs, Int rows,
                                      float* sums, Prefetcher& ahead) const {
    const Int down = ceil_div(rows, kTileHeight), least_height = rows / down, taller_tiles = rows % down;
    for (Int i = 0; i < down; ++i) {
      const Int height = i < taller_tiles ? least_height + 1 : least_height;
      for (Int j = 0; j < across; ++j) {
        const Unpacked* blocks = chunk + j * kChunk * kTileVectors;
        with_count<kTileHeight>(height, [&](auto height) {
          tile<height>(blocks, groups, inputs, x.stride, sums + j * kTileVectors * kLanes, ahead);
        });
      }
      inputs += height * x.stride;
      sums += height * kColumns;
    }
  }

  template <int Rows, class Unpacked>
  static __attribute__((noinline)) void tile(const Unpacked* blocks, Int groups, const uint8_t* inputs, Int stride,
                                             float* sums, Prefetcher& prefetcher) {
    Prefetcher ahead = prefetcher;
    updating<Rows, kTileVectors>(sums, kColumns, [&](auto& totals) __attribute__((always_inline)) {
      for (Int group = 0; group < groups; ++group, blocks += kTileVectors, inputs += kGroupBytes<Unpacked>) {
        ahead.advance();
        const uintptr_t next_tiles_inputs = uintptr_t(inputs) + Rows * stride;
        LITCACHE_UNROLL
        for (int r = 0; r < Rows; ++r) prefetch<kGroupBytes<Unpacked>>(next_tiles_inputs + r * stride);
        add_group(blocks, 0, inputs, stride, totals);
      }
    });
    prefetcher = ahead;
  }

  // Copies sums [rows, width] into `out`, from row `top` and this column on, and adds the bias.
  void write(const float* sums, Int top, Int rows, Int column, Int width) const {
    const Int count = std::min(width, out.cols - column);
    for (Int r = 0; r < rows; ++r) scale(sums + r * width, 1.f, count, out.row(top + r) + column);
    if (bias) add_bias(out.row_range(top, rows), bias, column, count);
  }
};

}  // namespace litcache
