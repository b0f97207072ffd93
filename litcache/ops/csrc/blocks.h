// Reading a block of quantised weights. Blocks lie in panels of 16 rows (see ops/packed.py), so each lane is a row.
//
// The kernels take a group of 32 columns at a time, in turns of one 32-bit word: four bytes, two shorts or one float.
// A group has one or two parts, each with a scale and perhaps a minimum: weight = scale * (code - bias) - minimum.
#pragma once

#include "weight_formats.h"

namespace litcache {

// One vector of rows in a block of format F, as it is stored.
template <class F>
struct StoredBlock {
  static constexpr bool kHasFloats = !std::is_void_v<typename F::FloatCode>;
  static constexpr int kTop = F::kHasLevels ? F::kTopLevel : (1 << F::kCodes.bits()) - 1;
  using Sum = std::conditional_t<kHasFloats, FloatSum,
                                 std::conditional_t<F::kCodes.is_signed, ShortSum, ByteSum<room_for(kTop)>>>;
  static constexpr int kGroups = F::kColumns / kGroup, kParts = kGroup / F::kScaledTogether;
  static constexpr bool kHasMinimum = F::kMinimumAt >= 0 || F::kOffsetAt >= 0 || bool(F::kZeroPoint);
  static constexpr Int kBytes = F::kBytes * kPanelRows;

  const uint8_t* bytes;
  Int row;  // of the first lane

  LITCACHE_INLINE Ints codes(int group, int turn) const {
    const int column = group * kGroup + turn * Sum::kPerWord;
    if constexpr (kHasFloats) {
      return Ints(load_float<typename F::FloatCode>(column * sizeof(typename F::FloatCode)));
    } else if constexpr (F::kCodes.is_signed) {
      return Sum::load_codes(address(F::kCodes.runs[0].offset + column, 2), 2 * kPanelRows);
    } else {
      Bits codes = four_codes(F::kCodes.runs[0], column);
      if constexpr (F::kCodes.runs[1].width > 0) codes |= four_codes(F::kCodes.runs[1], column);
      if constexpr (F::kHasLevels) return look_up_bytes(F::kLevels, Ints(codes));
      return Ints(codes);
    }
  }

  // Parts are counted from the start of the block.
  LITCACHE_INLINE Vec scale(int part) const {
    if constexpr (F::kScaleAt < 0) return splat(1);
    const Vec scale = load_float<typename F::Scale>(F::kScaleAt);
    if constexpr (bool(F::kGroupScales)) return scale * number(F::kGroupScales, part);
    return scale;
  }

  LITCACHE_INLINE Vec minimum(int part) const {
    if constexpr (F::kMinimumAt >= 0) return load_float<F16>(F::kMinimumAt) * number(F::kGroupMinimums, part);
    if constexpr (F::kOffsetAt >= 0) return -load_float<F16>(F::kOffsetAt);
    if constexpr (bool(F::kZeroPoint)) return scale(part) * number(F::kZeroPoint, 0);
    return Vec{};
  }

 private:
  LITCACHE_INLINE const uint8_t* address(int offset, int unit) const {
    return bytes + offset * kPanelRows + row * unit;
  }

  template <class T>
  LITCACHE_INLINE Vec load_float(int offset) const {
    return load(reinterpret_cast<const T*>(address(offset, sizeof(T))));
  }

  // A run's bits of the four codes from `column` on, each in its place in a byte.
  LITCACHE_INLINE Bits four_codes(const BitRun& run, int column) const {
    const uint32_t mask = (((1 << run.width) - 1) << run.place) * 0x01010101u;
    if (run.span == 1) {  // four adjacent bits, which a product with 1 + 2^7 + 2^14 + 2^21 spreads over the bytes
      const Bits word = read_as<Bits>(address(run.offset, 4));
      return (word >> column & 15) * (0x00204081u << run.place) & mask;
    }
    const Bits word = read_as<Bits>(address(run.offset + run.byte_of(column), 4));
    const int shift = run.shift_of(column) - run.place;
    return (shift >= 0 ? word >> shift : word << -shift) & mask;
  }

  LITCACHE_INLINE Vec number(const Integers& numbers, int index) const {
    Ints value{};
    LITCACHE_UNROLL
    for (const BitRun& run : numbers.runs) {
      if (run.width == 0 || index < run.first || index >= run.first + run.length) continue;
      const int byte = run.byte_of(index - run.first);
      const int shift = byte % run.unit * 8 + run.shift_of(index - run.first);
      const Bits word = load_units(address(run.offset + byte - byte % run.unit, run.unit), run.unit);
      value |= numbers.is_signed ? Ints(word << (24 - shift)) >> 24
                                 : Ints((word >> shift & ((1 << run.width) - 1)) << run.place);
    }
    return __builtin_convertvector(value - numbers.bias, Vec);
  }
};

// One group of one vector of rows, with nothing left to decode. Many formats come to the same type here, and so share
// the kernel for many rows.
template <class SumType, int Parts, bool HasMinimum>
struct UnpackedBlock {
  using Sum = SumType;
  static constexpr int kGroups = 1, kParts = Parts;
  static constexpr bool kHasMinimum = HasMinimum;

  Ints words[kGroup / Sum::kPerWord];
  Vec scales[Parts * (HasMinimum ? 2 : 1)];  // and then the minimums

  LITCACHE_INLINE Ints codes(int, int turn) const { return words[turn]; }
  LITCACHE_INLINE Vec scale(int part) const { return scales[part]; }
  LITCACHE_INLINE Vec minimum([[maybe_unused]] int part) const {
    if constexpr (HasMinimum) return scales[Parts + part];
    return Vec{};
  }

  // The weights of one column.
  LITCACHE_INLINE Vec weights(int column, int bias) const {
    const int part = column * Parts / kGroup;
    const Vec code = Sum::code(words[column / Sum::kPerWord], column % Sum::kPerWord);
    return (code - float(bias)) * scale(part) - minimum(part);
  }
};

template <class F>
using UnpackedOf = UnpackedBlock<typename StoredBlock<F>::Sum, StoredBlock<F>::kParts, StoredBlock<F>::kHasMinimum>;

// Unpacks `groups` groups, which begin with a block, of one vector of rows. They go to every `step`-th place of `out`.
template <class F>
void unpack(const uint8_t* bytes, Int row, Int groups, UnpackedOf<F>* out, Int step) {
  using Block = StoredBlock<F>;
  for (Int done = 0; done < groups; done += Block::kGroups, bytes += Block::kBytes) {
    const Block block{bytes, row};
    LITCACHE_UNROLL_IF_WIDE
    for (int group = 0; group < Block::kGroups; ++group, out += step) {
      LITCACHE_UNROLL
      for (int turn = 0; turn < kGroup / Block::Sum::kPerWord; ++turn) out->words[turn] = block.codes(group, turn);
      LITCACHE_UNROLL
      for (int part = 0; part < Block::kParts; ++part) {
        out->scales[part] = block.scale(group * Block::kParts + part);
        if constexpr (Block::kHasMinimum) {
          out->scales[Block::kParts + part] = block.minimum(group * Block::kParts + part);
        }
      }
    }
  }
}

constexpr Int kChunk = 8;  // groups that are unpacked at a time: whole blocks of every format

// What a kernel that works on unpacked blocks needs to know of the stored ones.
template <class Unpacked>
struct Unpacker {
  void (*unpack)(const uint8_t* bytes, Int row, Int groups, Unpacked* out, Int step);
  Int block_groups, block_bytes;
  int bias;

  Int groups_in(Int bytes) const { return bytes / block_bytes * block_groups; }
  Int offset_of(Int group) const { return group / block_groups * block_bytes; }
};

template <class F>
constexpr Unpacker<UnpackedOf<F>> kUnpacker{unpack<F>, StoredBlock<F>::kGroups, StoredBlock<F>::kBytes, F::kCodes.bias};

}  // namespace litcache
