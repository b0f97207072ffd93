// In which order a product that is bound by memory reads its weights. Results are the same either way.
#pragma once

#include "vec.h"

#if defined(LITCACHE_AVX512) || defined(LITCACHE_AVX2)
#include <cpuid.h>
#endif

namespace litcache {

// Zen 3 is fastest when a loop takes turns at a few long streams. On Zen 5 that halves the speed, and one stream that
// is prefetched far ahead does better.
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
