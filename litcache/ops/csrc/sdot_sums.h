// The integer sums of sums.h for Arm's `sdot`, with the same results.
//
// `sdot` multiplies signed bytes only. It can take one word of its second operand for all lanes, so one load of
// activations serves several turns.
#pragma once

#include "integers.h"

namespace litcache {

// Adds to each lane the products of its four codes with one of the four words of `inputs`.
LITCACHE_INLINE Ints add_word_products(Ints sums, Ints codes, Ints inputs, int word) {
  const int32x4_t total = int32x4_t(sums);
  const int8x16_t a = int8x16_t(codes), b = int8x16_t(inputs);
  if (word == 0) return Ints(vdotq_laneq_s32(total, a, b, 0));
  if (word == 1) return Ints(vdotq_laneq_s32(total, a, b, 1));
  if (word == 2) return Ints(vdotq_laneq_s32(total, a, b, 2));
  return Ints(vdotq_laneq_s32(total, a, b, 3));
}

constexpr Ints kOnes = Ints{} + 0x01010101;

// A 16-bit activation is stored as two signed bytes, and equals 256 * high + low + 128. So the sum is made of three:
// the codes times the high bytes, times the low bytes, and alone. A turn has a word of low bytes, then one of high.
struct ShortSum {
  using Input = int16_t;
  static constexpr int kPerWord = 4;
  Ints low{}, high{}, code_sum{};  // the compiler computes `code_sum` once for all rows of activations

  static LITCACHE_INLINE Ints load_codes(const uint8_t* pairs, Int step) {
    const auto padded = [](const uint8_t* p) { return vcombine_u16(read_as<uint16x4_t>(p), uint16x4_t{}); };
    return Ints(vzip1q_u16(padded(pairs), padded(pairs + step)));
  }
  static LITCACHE_INLINE Ints inputs(const Input* part, int turn) {
    return read_as<Ints>(part + turn / 2 * 2 * kPerWord);
  }
  static LITCACHE_INLINE Vec code(Ints word, int i) {
    return __builtin_convertvector(Ints(Bits(word) << (24 - 8 * i)) >> 24, Vec);
  }

  LITCACHE_INLINE void add(int turn, Ints codes, Ints inputs) {
    low = add_word_products(low, codes, inputs, turn % 2 * 2);
    high = add_word_products(high, codes, inputs, turn % 2 * 2 + 1);
    code_sum = add_word_products(code_sum, codes, kOnes, 0);
  }
  LITCACHE_INLINE void start_at(Ints) {}
  LITCACHE_INLINE Vec value() const { return __builtin_convertvector(high * 256 + low + code_sum * 128, Vec); }
};

// Codes are unsigned, up to `Top`. If that is too much for a signed byte, they go in as 128 less, and `value` adds
// 128 times the sum of the activations to make up for it.
template <int Top>
struct ByteSum {
  using Input = int8_t;
  static constexpr int kPerWord = 4;
  static constexpr bool kIsLowered = Top > 127;
  Ints total{}, input_sum{};

  static LITCACHE_INLINE Ints inputs(const Input* part, int turn) {
    return read_as<Ints>(part + turn / 4 * 4 * kPerWord);
  }
  static LITCACHE_INLINE Vec code(Ints word, int i) { return __builtin_convertvector(word >> 8 * i & 255, Vec); }

  LITCACHE_INLINE void add(int turn, Ints codes, Ints inputs) {
    total = add_word_products(total, kIsLowered ? Ints(Bits(codes) ^ 0x80808080) : codes, inputs, turn % 4);
    if constexpr (kIsLowered) input_sum = add_word_products(input_sum, kOnes, inputs, turn % 4);
  }
  LITCACHE_INLINE void start_at(Ints start) { total = start; }
  LITCACHE_INLINE Vec value() const { return __builtin_convertvector(total + input_sum * 128, Vec); }
};

constexpr int room_for(int top) { return top > 127 ? 255 : 127; }

// Stores a group of rounded activations as the sums above load them. Flipping bit 7 takes 128 off a low byte.
template <class Input, size_t Count>
LITCACHE_INLINE void store_inputs(const Ints (&values)[Count], Input* out) {
  if constexpr (sizeof(Input) == 1) {
    store_narrowed(values, out);
  } else {
    constexpr uint8x8_t kLowThenHigh = {0, 4, 8, 12, 1, 5, 9, 13};
    LITCACHE_UNROLL
    for (size_t i = 0; i < Count; ++i) {
      vst1_u8(reinterpret_cast<uint8_t*>(out + i * kLanes), vqtbl1_u8(uint8x16_t(values[i] ^ 128), kLowThenHigh));
    }
  }
}

}  // namespace litcache
