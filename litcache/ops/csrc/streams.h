// In which order a kernel that is bound by memory reads its data: as one stream from start to end, or in bands.
//
// Bands are a few equal, contiguous parts of the data, at which a loop takes turns. A product with weights gives the
// same result either way. Attention sums its values in the order in which it reads them, so its rounding differs.
#pragma once

#include "vec.h"

#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX2)
#include <cpuid.h>
#endif

namespace litcache {

// Zen 3 is fastest with bands. On Zen 5 they can halve the speed, and one stream that is prefetched far ahead does
// better. The `one_pass` of `Linear` and that of `PackedLinear` do not ask: they read bands on any processor.
inline bool prefers_one_stream() {
#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX2)
  static const bool is_zen5_or_later = [] {
    constexpr unsigned kZen5Family = 0x1a;
    unsigned signature, ebx, ecx, edx;
    if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &signature, &ebx, &ecx, &edx)) return false;
    const unsigned base_family = signature >> 8 & 0xf;
    const unsigned extended_family = signature >> 20 & 0xff;
    return base_family + extended_family >= kZen5Family;
  }();
  return is_zen5_or_later;
#else
  return false;
#endif
}

}  // namespace litcache
