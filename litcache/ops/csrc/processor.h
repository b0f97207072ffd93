// Which instruction sets this processor has.
#pragma once

#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace litcache {

#if defined(__x86_64__)
// This asks CPUID itself, since some compilers that build for AVX-VNNI lack it in `__builtin_cpu_supports`.
inline bool has_avx_vnni() {
  unsigned eax, ebx, ecx, edx;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) || eax < 1) return false;  // eax is the last subleaf
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  return eax >> 4 & 1;
}
#elif defined(__aarch64__)
inline bool has_sdot() {
#if defined(__APPLE__)
  int answer = 0;
  size_t size = sizeof answer;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &answer, &size, nullptr, 0) == 0 && answer;
#elif defined(HWCAP_ASIMDDP)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

// The names are those of CMakeLists.txt.
inline bool processor_supports(std::string_view name) {
#if defined(__x86_64__)
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask for.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (name == "avx2") return avx2;
  if (name == "avx_vnni") return avx2 && has_avx_vnni();
  if (name == "avx512") {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vnni");
  }
#elif defined(__aarch64__)
  if (name == "neon") return true;
  if (name == "neon_dot") return has_sdot();
#endif
  return name == "portable";
}

}  // namespace litcache
