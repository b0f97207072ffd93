// The integer half of the vector layer. Each 32-bit lane holds two shorts or four bytes, whose products it sums.
#pragma once

#include "vec.h"

namespace litcache {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

LITCACHE_INLINE Ints repeated(const void* word) { return read_as<int32_t>(static_cast<const char*>(word)) - Ints{}; }

LITCACHE_INLINE Ints load_nibbles(const uint8_t* p, bool high) { return Ints(read_as<Bits>(p) >> 4 * high & 0x0f0f0f0f); }

#if defined(LITCACHE_AVX512)

LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) { return Ints(_mm512_cvtepi8_epi16(read_as<__m256i>(p))); }
LITCACHE_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}
LITCACHE_INLINE Ints add_byte_products(Ints sums, Ints nibbles, Ints bytes) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(nibbles), __m512i(bytes)));
}
inline int32_t byte_sums_start(int32_t value) { return value; }
LITCACHE_INLINE Ints byte_sums(Ints sums) { return sums; }

#else

#if defined(LITCACHE_AVX2)
// Or GCC adds the products up as a tree, for which there are too few registers.
LITCACHE_INLINE Ints in_order(Ints sums) {
  asm("" : "+x"(sums));
  return sums;
}
LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) { return Ints(_mm256_cvtepi8_epi16(read_as<__m128i>(p))); }
LITCACHE_INLINE Ints short_products(Ints a, Ints b) { return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b))); }
LITCACHE_INLINE Shorts byte_products(Ints a, Ints b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
#else
LITCACHE_INLINE Ints in_order(Ints sums) { return sums; }
LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) {
  using Bytes = int8_t __attribute__((vector_size(2 * kLanes)));
  return Ints(__builtin_convertvector(read_as<Bytes>(p), Shorts));
}
LITCACHE_INLINE Ints short_products(Ints a, Ints b) {
  return (Ints(Bits(a) << 16) >> 16) * (Ints(Bits(b) << 16) >> 16) + (a >> 16) * (b >> 16);
}
LITCACHE_INLINE Shorts byte_products(Ints a, Ints b) {
  return (Shorts(a) & 15) * (Shorts(UnsignedShorts(b) << 8) >> 8) + (Shorts(a) >> 8) * (Shorts(b) >> 8);
}
#endif

LITCACHE_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) { return in_order(sums + short_products(a, b)); }

// A lane keeps two sums of 16 bits. Each takes 16 products of a nibble and a byte, and half of the start: 32,512 at most.
LITCACHE_INLINE Ints add_byte_products(Ints sums, Ints nibbles, Ints bytes) {
  return in_order(Ints(UnsignedShorts(sums) + UnsignedShorts(byte_products(nibbles, bytes))));
}
inline int32_t byte_sums_start(int32_t even_value) { return uint16_t(even_value / 2) * 0x10001u; }
LITCACHE_INLINE Ints byte_sums(Ints sums) { return short_products(sums, Ints{} + 0x10001); }

#endif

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
#else
  for (size_t i = 0; i < Count * kLanes; ++i) out[i] = values[i / kLanes][i % kLanes];
#endif
}

}  // namespace litcache
