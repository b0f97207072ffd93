// The integer half of the vector layer. Each 32-bit lane holds two shorts or four bytes, whose products it sums.
#pragma once

#include "vec.h"

namespace litcache {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));

LITCACHE_INLINE Ints repeated(const void* word) { return read_as<int32_t>(static_cast<const char*>(word)) - Ints{}; }

// Loads unsigned numbers of `unit` bytes each.
LITCACHE_INLINE Bits load_units(const uint8_t* p, int unit) {
  if (unit == 1) return load_bytes(p);
#if defined(LITCACHE_NEON)
  if (unit == 2) return Bits(vmovl_u16(read_as<uint16x4_t>(p)));
#else
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  if (unit == 2) return __builtin_convertvector(read_as<Halves>(p), Bits);
#endif
  return read_as<Bits>(p);
}

// The primitives of each instruction set. `add_byte_products` and `byte_products` take unsigned codes and signed
// inputs, and the latter only codes up to 127.
#if defined(LITCACHE_AVX512)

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

#elif defined(LITCACHE_AVX2)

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

#elif defined(LITCACHE_NEON)

LITCACHE_INLINE Ints in_order(Ints sums) { return sums; }
LITCACHE_INLINE Ints load_as_shorts(const uint8_t* p) { return Ints(vmovl_s8(read_as<int8x8_t>(p))); }
LITCACHE_INLINE Ints look_up_bytes(const uint8_t* table, Ints indices) {
  return Ints(vqtbl1q_u8(vld1q_u8(table), uint8x16_t(indices)));
}
LITCACHE_INLINE Ints short_products(Ints a, Ints b) {
  const int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Ints(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
}
LITCACHE_INLINE Shorts byte_products(Ints a, Ints b) {
  const int8x16_t x = int8x16_t(a), y = int8x16_t(b);
  return Shorts(vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(y)), vmull_high_s8(x, y)));
}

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

#if defined(LITCACHE_AVX_VNNI)
LITCACHE_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}
LITCACHE_INLINE Ints add_byte_products(Ints sums, Ints codes, Ints bytes) {
  return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(codes), __m256i(bytes)));
}
#elif !defined(LITCACHE_AVX512)
LITCACHE_INLINE Ints add_short_products(Ints sums, Ints a, Ints b) { return in_order(sums + short_products(a, b)); }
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
#elif defined(LITCACHE_AVX512)
  for (size_t i = 0; i < Count; ++i) {
    if constexpr (sizeof(Code) == 2) {
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(out) + i, _mm512_cvtepi32_epi16(__m512i(values[i])));
    } else {
      _mm_storeu_si128(reinterpret_cast<__m128i*>(out) + i, _mm512_cvtepi32_epi8(__m512i(values[i])));
    }
  }
#elif defined(LITCACHE_NEON)
  static_assert(Count % 2 == 0);
  LITCACHE_UNROLL
  for (size_t i = 0; i < Count; i += 2) {
    const int16x8_t shorts = vuzp1q_s16(int16x8_t(values[i]), int16x8_t(values[i + 1]));
    if constexpr (sizeof(Code) == 2) {
      vst1q_s16(out + i * kLanes, shorts);
    } else {
      vst1_s8(out + i * kLanes, vmovn_s16(shorts));
    }
  }
#else
  for (size_t i = 0; i < Count * kLanes; ++i) out[i] = values[i / kLanes][i % kLanes];
#endif
}

}  // namespace litcache
