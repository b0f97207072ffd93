// The integer half of the vector layer. Each 32-bit lane holds two shorts or four bytes, whose products it sums.
#pragma once

#include "vec.h"

namespace litcache {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

LITCACHE_INLINE Ints repeated(const void* word) { return read_as<int32_t>(static_cast<const char*>(word)) - Ints{}; }

// Loads unsigned numbers of `unit` bytes each.
LITCACHE_INLINE Bits load_units(const uint8_t* p, int unit) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  if (unit == 1) return load_bytes(p);
  if (unit == 2) return __builtin_convertvector(read_as<Halves>(p), Bits);
  return read_as<Bits>(p);
}

#if defined(LITCACHE_AVX512)
constexpr bool kHasByteDot = true;
LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) { return Ints(_mm512_cvtepi8_epi16(read_as<__m256i>(p))); }
LITCACHE_INLINE Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return Ints(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read_as<__m128i>(table)), __m512i(indices)));
}
LITCACHE_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
LITCACHE_INLINE Ints add_byte_products(Ints sums, Ints codes, Ints bytes) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(codes), __m512i(bytes)));
}

#else

constexpr bool kHasByteDot = false;

#if defined(LITCACHE_AVX2)
// Or GCC adds the products up as a tree, for which there are too few registers.
LITCACHE_INLINE Ints in_order(Ints sums) {
  asm("" : "+x"(sums));
  return sums;
}
LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) { return Ints(_mm256_cvtepi8_epi16(read_as<__m128i>(p))); }
LITCACHE_INLINE Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return Ints(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(read_as<__m128i>(table)), __m256i(indices)));
}
LITCACHE_INLINE Ints short_products(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
LITCACHE_INLINE Shorts byte_products(Ints a, Ints b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
#else
LITCACHE_INLINE Ints in_order(Ints sums) { return sums; }
LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return Ints(__builtin_convertvector(read_as<Bytes>(p), Shorts));
}
inline Ints look_up_bytes(const uint8_t* table, Ints indices) {
  uint8_t bytes[sizeof indices];
  std::memcpy(bytes, &indices, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return read_as<Ints>(bytes);
}
LITCACHE_INLINE Ints short_products(Ints a, Ints b) {
  return (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16) + (a >> 16) * (b >> 16);
}
LITCACHE_INLINE Shorts byte_products(Ints a, Ints b) {
  return (Shorts(a) & 127) * (Shorts(UnsignedShorts(b) << 8) >> 8) + (Shorts(a) >> 8) * (Shorts(b) >> 8);
}
#endif

LITCACHE_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) { return in_order(sums + short_products(a, b)); }

#endif

// The three kinds of running sum of codes times activations. Each takes a word of both in a turn, and all its turns
// are a part of a group. `code` gives one of a word's codes.

struct FloatSum {
  using Input = float;
  static constexpr int kPerWord = 1;
  Vec total{};

  static LITCACHE_INLINE Vec code(Ints word, int) { return Vec(word); }
  LITCACHE_INLINE void add(int, Ints codes, Ints inputs) { total += Vec(codes) * Vec(inputs); }
  LITCACHE_INLINE void start_at(Ints) {}
  LITCACHE_INLINE Vec value() const { return total; }
};

struct ShortSum {
  using Input = int16_t;
  static constexpr int kPerWord = 2;
  Ints total{};

  static LITCACHE_INLINE Vec code(Ints word, int i) { return __builtin_convertvector(Ints(Bits(word) << (16 - 16 * i)) >> 16, Vec); }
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

  static LITCACHE_INLINE Vec code(Ints word, int i) { return __builtin_convertvector(word >> 8 * i & 255, Vec); }
  LITCACHE_INLINE void start_at(Ints start) { total = start; }

#if defined(LITCACHE_AVX512)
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
constexpr int room_for(int top) { return kHasByteDot || top > 63 ? 255 : top > 31 ? 63 : top > 15 ? 31 : 15; }

// The values must fit.
template <class Code, size_t Count>
LITCACHE_INLINE void store_narrowed(const Ints (&values)[Count], Code* out) {
#if defined(LITCACHE_AVX2)
  static_assert(Count == 4);
  const __m256i a = _mm256_packs_epi32(__m256i(values[0]), __m256i(values[1]));
  const __m256i b = _mm256_packs_epi32(__m256i(values[2]), __m256i(values[3]));
  const auto put = [=](int index, __m256i v) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + index, v); };
  if constexpr (sizeof(Code) == 2) {
    put(0, _mm256_permute4x64_epi64(a, 0xd8)), put(1, _mm256_permute4x64_epi64(b, 0xd8));
  } else {
    put(0, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(a, b), _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
  }
#elif defined(LITCACHE_AVX512)
  for (size_t i = 0; i < Count; ++i) {
    if constexpr (sizeof(Code) == 2) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + i, _mm512_cvtepi32_epi16(__m512i(values[i])));
    } else {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out) + i, _mm512_cvtepi32_epi8(__m512i(values[i])));
    }
  }
#else
  for (size_t i = 0; i < Count * kLanes; ++i) out[i] = values[i / kLanes][i % kLanes];
#endif
}

}  // namespace litcache
