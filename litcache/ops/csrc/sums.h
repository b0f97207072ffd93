// The three kinds of running sum of codes times activations. Each takes a word of both in a turn, and all its turns
// are a part of a group. `inputs` loads a turn's activations, and `code` gives one of a word's codes.
#pragma once

#include "integers.h"

#if defined(LITCACHE_NEON_DOT)
#include "sdot_sums.h"
#endif

namespace litcache {

struct FloatSum {
  using Input = float;
  static constexpr int kPerWord = 1;
  Vec total{};

  static LITCACHE_INLINE Ints inputs(const Input* part, int turn) { return repeated(part + turn); }
  static LITCACHE_INLINE Vec code(Ints word, int) { return Vec(word); }
  LITCACHE_INLINE void add(int, Ints codes, Ints inputs) { total += Vec(codes) * Vec(inputs); }
  LITCACHE_INLINE void start_at(Ints) {}
  LITCACHE_INLINE Vec value() const { return total; }
};

#if !defined(LITCACHE_NEON_DOT)

// Codes are signed bytes, stored in pairs.
struct ShortSum {
  using Input = int16_t;
  static constexpr int kPerWord = 2;
  Ints total{};

  static LITCACHE_INLINE Ints load_codes(const uint8_t* pairs, Int /* bytes to the next pairs */) {
    return load_as_shorts(pairs);
  }
  static LITCACHE_INLINE Ints inputs(const Input* part, int turn) { return repeated(part + turn * kPerWord); }
  static LITCACHE_INLINE Vec code(Ints word, int i) {
    return __builtin_convertvector(Ints(Bits(word) << (16 - 16 * i)) >> 16, Vec);
  }
  LITCACHE_INLINE void add(int, Ints codes, Ints inputs) { total = add_short_products(total, codes, inputs); }
  LITCACHE_INLINE void start_at(Ints) {}
  LITCACHE_INLINE Vec value() const { return __builtin_convertvector(total, Vec); }
};

// Codes are unsigned, up to `Top`.
template <int Top>
struct ByteSum {
  using Input = int8_t;
  static constexpr int kPerWord = 4;
  Ints total{};

  static LITCACHE_INLINE Ints inputs(const Input* part, int turn) { return repeated(part + turn * kPerWord); }
  static LITCACHE_INLINE Vec code(Ints word, int i) { return __builtin_convertvector(word >> 8 * i & 255, Vec); }
  LITCACHE_INLINE void start_at(Ints start) { total = start; }

#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX_VNNI)
  LITCACHE_INLINE void add(int, Ints codes, Ints inputs) { total = add_byte_products(total, codes, inputs); }
  LITCACHE_INLINE Vec value() const { return __builtin_convertvector(total, Vec); }
#else
  // Products are summed in 16 bits for as many turns as cannot overflow. Codes too large for one go as two nibbles.
  static constexpr bool kSplits = Top > 127;
  static constexpr int kTurns = kSplits ? 8 : 32767 / (2 * Top * 127);
  Ints low{}, high{};

  static LITCACHE_INLINE Ints plus(Ints sums, Shorts products) { return in_order(Ints(Shorts(sums) + products)); }

  LITCACHE_INLINE void add(int turn, Ints codes, Ints inputs) {
    if (turn % kTurns == 0 && turn > 0) total = widened();
    const Shorts products = byte_products(kSplits ? codes & 0x0f0f0f0f : codes, inputs);
    low = turn % kTurns == 0 ? Ints(products) : plus(low, products);
    if constexpr (kSplits) high = plus(high, byte_products(codes >> 4 & 0x0f0f0f0f, inputs));
  }
  LITCACHE_INLINE Ints widened() const {
    const Ints sum = total + short_products(low, Ints{} + 0x10001);
    return kSplits ? sum + short_products(high, Ints{} + 0x100010) : sum;
  }
  LITCACHE_INLINE Vec value() const { return __builtin_convertvector(widened(), Vec); }
#endif
};

// The `Top` to use for codes up to `top`. There are few, so that formats share kernels.
#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX_VNNI)
constexpr int room_for(int) { return 255; }
#else
constexpr int room_for(int top) { return top > 63 ? 255 : top > 31 ? 63 : top > 15 ? 31 : 15; }
#endif

// Stores a group of rounded activations as the sums load them.
template <class Input, size_t Count>
LITCACHE_INLINE void store_inputs(const Ints (&values)[Count], Input* out) {
  store_narrowed(values, out);
}

#endif

}  // namespace litcache
