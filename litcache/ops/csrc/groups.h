// Activations as quantised weights take them, in groups of 32, and the product of one group with the weights' blocks.
//
// Beside integer codes, activations are rounded too: to 16 bits beside 8-bit codes, where 8 would double the error,
// and to 8 bits beside narrower ones.
#pragma once

#include "blocks.h"

namespace litcache {

// One group of one row of activations.
template <class Input>
struct Group {
  float scale;
  union {               // for each part:
    float sums[2];      // of the codes, if the weights have a minimum
    int32_t starts[2];  // otherwise what cancels the weights' bias
  };
  Input codes[kGroup];
};

template <class Block>
constexpr Int kGroupBytes = sizeof(Group<typename Block::Sum::Input>);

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
      if (wants_sums) {
        group.sums[part] = sum;
      } else {
        group.starts[part] = std::isnan(sum) ? 0 : -bias * int32_t(sum);
      }
    }
    group.scale = scale;
  }
};

// Adds to `totals` the products of one group of some rows of activations with that of a few vectors of weight rows.
template <class Block, int Rows, int Vectors>
LITCACHE_INLINE void add_group(const Block* blocks, int group, const uint8_t* inputs, Int stride,
                               Vec (&totals)[Rows][Vectors]) {
  using Sum = typename Block::Sum;
  constexpr int kTurns = kGroup / Sum::kPerWord / Block::kParts;
  const auto input = [=](int r) { return reinterpret_cast<const Group<typename Sum::Input>*>(inputs + r * stride); };
  LITCACHE_UNROLL
  for (int part = 0; part < Block::kParts; ++part) {
    Sum sums[Rows][Vectors];
    if constexpr (!Block::kHasMinimum) {
      LITCACHE_UNROLL
      for (int i = 0; i < Rows * Vectors; ++i) {
        sums[i / Vectors][i % Vectors].start_at(repeated(input(i / Vectors)->starts + part));
      }
    }
    LITCACHE_UNROLL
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

}  // namespace litcache
