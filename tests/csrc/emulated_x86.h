// AVX-512's and AVX-VNNI's intrinsics on a processor with only AVX2. Include it before all else.
//
// SIMDe has most. Those that its version 0.7.4 lacks only convert each element, as the vector extension does.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cvt.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/shuffle.h>

#include <cstdint>

#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_cvtepi8_epi16 simde_mm512_cvtepi8_epi16
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32 simde_mm512_dpwssd_epi32
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8

namespace emulated {

template <class T>
using Sixteen __attribute__((vector_size(16 * sizeof(T)))) = T;

template <class From, class To, class Result, class Argument>
Result convert(Argument vector) {
  return Result(__builtin_convertvector(Sixteen<From>(vector), Sixteen<To>));
}

}  // namespace emulated

#define _mm512_cvtepi32_epi16 emulated::convert<int32_t, int16_t, __m256i>
#define _mm512_cvtepi32_epi8 emulated::convert<int32_t, int8_t, __m128i>
#define _mm512_cvtepu16_epi32 emulated::convert<uint16_t, int32_t, __m512i>
#define _mm512_cvtepu8_epi32 emulated::convert<uint8_t, int32_t, __m512i>
#define _mm512_cvtph_ps emulated::convert<_Float16, float, __m512>
