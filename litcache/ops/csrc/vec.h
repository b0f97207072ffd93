// The vector layer. With integers.h and the sums, it is all that knows an instruction set.
// Arithmetic uses the compiler's vector extension.
#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>
#include <utility>

#include "kernel.h"

#if defined(__x86_64__)
// GCC 12 warns of its own AVX-512 intrinsics, which start from undefined vectors on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Two builds only add integer dot products to another.
#if defined(LITCACHE_AVX_VNNI)
#define LITCACHE_AVX2
#elif defined(LITCACHE_NEON_DOT)
#define LITCACHE_NEON
#endif

#define LITCACHE_INLINE inline __attribute__((always_inline))
#define LITCACHE_UNROLL _Pragma("GCC unroll 16")

namespace litcache {

#if defined(LITCACHE_AVX512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LITCACHE_AVX2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(LITCACHE_NEON)
constexpr int kLanes = 4, kRegisters = 32;
#elif defined(LITCACHE_WIDE)  // AVX-512's blocking in plain C++, to test it on any machine
constexpr int kLanes = 16, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

// For long loops. Builds that take few products at a time would gain little for much time in the compiler.
#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX2) || defined(LITCACHE_NEON_DOT)
#define LITCACHE_UNROLL_IF_WIDE LITCACHE_UNROLL
#else
#define LITCACHE_UNROLL_IF_WIDE
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

struct BF16 {
  uint16_t bits;
};
struct F16 {
  uint16_t bits;
};

template <class To, class From>
LITCACHE_INLINE To read_as(const From* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

// Keeps the compiler from putting off the work on these values, and so from gathering a loop's prefetches at its top.
template <int Rows, int Columns>
LITCACHE_INLINE void finish([[maybe_unused]] Vec (&values)[Rows][Columns]) {
#if (defined(LITCACHE_AVX512) && defined(__AVX512F__)) || defined(LITCACHE_AVX2)  // emulated, AVX-512 has no registers
  LITCACHE_UNROLL
  for (int i = 0; i < Rows * Columns; ++i) asm volatile("" : "+v"(values[i / Columns][i % Columns]));
#elif defined(LITCACHE_NEON_DOT)
  LITCACHE_UNROLL
  for (int i = 0; i < Rows * Columns; ++i) asm volatile("" : "+w"(values[i / Columns][i % Columns]));
#endif
}

// Hides where a pointer came from, or GCC keeps each offset from it in a variable of its own.
template <class T>
LITCACHE_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

LITCACHE_INLINE Vec splat(float value) { return value - Vec{}; }
LITCACHE_INLINE Vec load(const float* p) { return read_as<Vec>(p); }
LITCACHE_INLINE void store(float* p, Vec v) { std::memcpy(p, &v, sizeof v); }

#if defined(LITCACHE_AVX512)
LITCACHE_INLINE Vec load(const BF16* p) { return Vec(Bits(_mm512_cvtepu16_epi32(read_as<__m256i>(p))) << 16); }
LITCACHE_INLINE Vec load(const F16* p) { return _mm512_cvtph_ps(read_as<__m256i>(p)); }
#elif defined(LITCACHE_AVX2)
LITCACHE_INLINE Vec load(const BF16* p) { return Vec(Bits(_mm256_cvtepu16_epi32(read_as<__m128i>(p))) << 16); }
LITCACHE_INLINE Vec load(const F16* p) { return _mm256_cvtph_ps(read_as<__m128i>(p)); }
#elif defined(LITCACHE_NEON)
LITCACHE_INLINE Vec load(const BF16* p) { return Vec(vshll_n_u16(read_as<uint16x4_t>(p), 16)); }
LITCACHE_INLINE Vec load(const F16* p) { return Vec(vcvt_f32_f16(read_as<float16x4_t>(p))); }
#else
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
LITCACHE_INLINE Vec load(const BF16* p) { return Vec(__builtin_convertvector(read_as<Halves>(p), Bits) << 16); }
LITCACHE_INLINE Vec load(const F16* p) {
  const Bits half = __builtin_convertvector(read_as<Halves>(p), Bits);
  const Bits exponent = half & 0x7c00, moved = (half & 0x7fff) << 13;
  const Bits subnormal = Bits(Vec(moved + (113u << 23)) - 0x1p-14f);
  const Bits magnitude = exponent == 0 ? subnormal : exponent == 0x7c00 ? moved | 0x7f800000 : moved + (112u << 23);
  return Vec(magnitude | (half & 0x8000) << 16);
}
#endif

// A whole number in some bits of a byte. The low bits must be set before the high ones.
template <int Shift, int Top>
struct Code {
  static constexpr int kTop = Top;
  uint8_t bits;

  void set(int value) { bits = Shift ? bits | value << Shift : value; }
};

LITCACHE_INLINE Bits load_bytes(const void* p) {
#if defined(LITCACHE_AVX512)
  return Bits(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p))));
#elif defined(LITCACHE_AVX2)
  return Bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(p))));
#elif defined(LITCACHE_NEON)
  const uint8x8_t bytes = vreinterpret_u8_u32(vdup_n_u32(read_as<uint32_t>(static_cast<const char*>(p))));
  return Bits(vmovl_u16(vget_low_u16(vmovl_u8(bytes))));
#else
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(read_as<Bytes>(static_cast<const char*>(p)), Bits);
#endif
}

template <int Shift, int Top>
LITCACHE_INLINE Vec load(const Code<Shift, Top>* p) {
  const Ints bytes = Ints(load_bytes(p));
  return __builtin_convertvector(Shift ? bytes >> Shift : Top == 255 ? bytes : bytes & Top, Vec);
}

// An 8-bit float. Moved into a float16, its bits are 256 times too small, subnormal ones too. NaN comes out as 480.
struct E4M3 {
  uint8_t bits;
};

LITCACHE_INLINE Vec load(const E4M3* p) {
  using Halves = int16_t __attribute__((vector_size(2 * kLanes)));
#if defined(LITCACHE_AVX512)
  const Halves wide = Halves(_mm256_cvtepi8_epi16(read_as<__m128i>(p)));
#elif defined(LITCACHE_AVX2)
  const Halves wide = Halves(_mm_cvtepi8_epi16(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
#elif defined(LITCACHE_NEON)
  const Halves wide = Halves(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(read_as<uint32_t>(p))))));
#else
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Halves wide = __builtin_convertvector(read_as<Bytes>(p), Halves);
#endif
  const Halves moved = wide * 128 & ~0x4000;
  return load(reinterpret_cast<const F16*>(&moved)) * 256.f;
}

// Half of the power of two that the byte stands for, 2^(bits - 127). The two smallest come out as zero.
struct HalvedE8M0 {
  uint8_t bits;
};

LITCACHE_INLINE Vec load(const HalvedE8M0* p) {
  const Ints exponent = Ints(load_bytes(p)) - 1;
  return Vec((exponent > 0 ? exponent : Ints{}) << 23);
}

// The first `count` elements, for the end of a row; the other lanes are zero.
template <class T>
LITCACHE_INLINE Vec load(const T* p, Int count) {
  if (count == kLanes) return load(p);
  T padded[kLanes] = {};
  std::memcpy(padded, p, count * sizeof(T));
  return load(padded);
}
LITCACHE_INLINE void store(float* p, Vec v, Int count) {
  if (count == kLanes) return store(p, v);
  std::memcpy(p, &v, count * sizeof(float));
}

// Calls body(offset, lanes) over `count` elements; `lanes` is a constant in all but the last call.
template <class Body>
LITCACHE_INLINE void for_vectors(Int count, Body body) {
  Int i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, std::integral_constant<Int, kLanes>{});
  if (i < count) body(i, count - i);
}

// Narrowing rounds to the nearest even value, as PyTorch does.
inline void narrow(float value, float* out) { *out = value; }
inline void narrow(float value, BF16* out) {
  const auto bits = read_as<uint32_t>(&value);
  out->bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
inline void narrow(float value, F16* out) {
#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX2)
  out->bits = _mm_extract_epi16(_mm_cvtps_ph(_mm_set_ss(value), _MM_FROUND_TO_NEAREST_INT), 0);
#elif defined(LITCACHE_NEON)
  out->bits = vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(value))), 0);
#else
  const float size = std::fabs(value);
  const auto bits = read_as<uint32_t>(&size);
  const uint32_t magnitude = size != size      ? 0x7e00
                             : size >= 65520.f ? 0x7c00
                             : size < 0x1p-14f ? uint32_t(std::nearbyint(size * 0x1p24f))
                                               : (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  out->bits = magnitude | (std::signbit(value) ? 0x8000 : 0);
#endif
}

// Calls body with a value of the element type that `dtype` names.
template <class Body>
LITCACHE_INLINE void with_type(DType dtype, Body body) {
  if (dtype == DType::bf16) return body(BF16{});
  if (dtype == DType::f16) return body(F16{});
  body(float{});
}

// Calls body with `count` (1 to Max) as a compile-time constant.
template <int Max, class Body>
LITCACHE_INLINE void with_count(Int count, Body body) {
  if constexpr (Max > 1) {
    if (count < Max) return with_count<Max - 1>(count, body);
  }
  body(std::integral_constant<int, Max>{});
}

// Copies part of a row of any float type as float32.
inline void widen(const Matrix& m, Int row, Int first, Int count, float* out) {
  with_type(m.dtype, [&](auto type) {
    const auto* in = m.row<decltype(type)>(row) + first;
    for_vectors(count, [&](Int i, auto n) { store(out + i, load(in + i, n), n); });
  });
}

// Of each two blocks of `Step` lanes, takes the first (or, if `Odd`, the second) from a and then from b.
template <int Step, bool Odd, size_t... Lane>
LITCACHE_INLINE Vec interleave(Vec a, Vec b, std::index_sequence<Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, ((Lane & Step ? kLanes + Lane - Step : Lane) + Odd * Step)...);
#else
  return __builtin_shuffle(a, b, Bits{((Lane & Step ? kLanes + Lane - Step : Lane) + Odd * Step)...});
#endif
}
template <int Step, bool Odd>
LITCACHE_INLINE Vec interleave(Vec a, Vec b) {
  return interleave<Step, Odd>(a, b, std::make_index_sequence<kLanes>{});
}

template <int Step = kLanes / 2>
LITCACHE_INLINE void transpose(Vec (&rows)[kLanes]) {
  LITCACHE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    if (i & Step) continue;
    const Vec a = rows[i], b = rows[i | Step];
    rows[i] = interleave<Step, false>(a, b);
    rows[i | Step] = interleave<Step, true>(a, b);
  }
  if constexpr (Step > 1) transpose<Step / 2>(rows);
}

LITCACHE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }

template <int Step = kLanes / 2>
LITCACHE_INLINE float sum_lanes(Vec v) {
  v += interleave<Step, true>(v, v);
  if constexpr (Step > 1) return sum_lanes<Step / 2>(v);
  return v[0];
}

// Sums each of kLanes vectors, and overwrites them on the way. Lane i of the result is `sum_lanes` of vector i, added
// in the same order but with far fewer shuffles.
template <int Step = kLanes / 2>
LITCACHE_INLINE Vec sum_lanes_of_each(Vec* vectors) {
  LITCACHE_UNROLL
  for (int i = 0; i < Step; ++i) {
    const Vec a = vectors[i], b = vectors[i + Step];
    vectors[i] = interleave<Step, false>(a, b) + interleave<Step, true>(a, b);
  }
  if constexpr (Step > 1) return sum_lanes_of_each<Step / 2>(vectors);
  return vectors[0];
}

template <int Step = kLanes / 2>
LITCACHE_INLINE float max_lanes(Vec v) {
  v = max(v, interleave<Step, true>(v, v));
  if constexpr (Step > 1) return max_lanes<Step / 2>(v);
  return v[0];
}

// e^x = 2^n * e^r with |r| <= ln(2) / 2. It is zero below -87, saturates above 88, and keeps NaN.
LITCACHE_INLINE Vec exp(Vec x) {
  const Vec bounded = x > 88.f ? splat(88.f) : x;
  const Vec shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
  const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
  Vec series = r * (1.f / 720) + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return x < -87.f ? Vec{} : series * Vec((Bits(shifted) + 127) << 23);
}

LITCACHE_INLINE Vec sigmoid(Vec x) { return 1.f / (1.f + exp(-x)); }

// cap * tanh(x / cap), since tanh(y) is 2 * sigmoid(2y) - 1.
LITCACHE_INLINE Vec soft_cap(Vec x, float cap) { return (sigmoid(x * (2 / cap)) - 0.5f) * (2 * cap); }

inline float dot(const float* a, const float* b, Int count) {
  Vec sum{};
  for_vectors(count, [&](Int i, auto n) { sum += load(a + i, n) * load(b + i, n); });
  return sum_lanes(sum);
}

// The index of the largest value, or of the first of them if several are equal.
inline Int index_of_largest(const float* values, Int count) {
  Vec peaks = splat(values[0]);
  Ints places{};  // in each lane, where the vector with its peak begins
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Vec next = load(values + i);
    places = next > peaks ? i - Ints{} : places;
    peaks = max(next, peaks);
  }
  const float peak = max_lanes(peaks);
  Int best = peak > values[0] ? count - 1 : 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (peaks[lane] == peak) best = std::min<Int>(best, places[lane] + lane);
  }
  for (; i < count; ++i) best = values[i] > values[best] ? i : best;
  return best;
}

inline void scale(const float* in, float factor, Int count, float* out) {
  for_vectors(count, [&](Int i, auto n) { store(out + i, load(in + i, n) * factor, n); });
}

inline void add_scaled(const float* in, float factor, Int count, float* out) {
  for_vectors(count, [&](Int i, auto n) { store(out + i, load(out + i, n) + load(in + i, n) * factor, n); });
}

// Adds the bias to columns [first, first + count) of every row.
__attribute__((noinline)) inline void add_bias(const Matrix& out, const Matrix& bias, Int first, Int count) {
  with_type(bias.dtype, [&](auto type) {
    for (Int r = 0; r < out.rows; ++r) {
      float* y = out.row(r) + first;
      const auto* in = bias.row<decltype(type)>(0) + first;
      for_vectors(count, [&](Int i, auto n) { store(y + i, load(y + i, n) + load(in + i, n), n); });
    }
  });
}

}  // namespace litcache
