cmake_minimum_required(VERSION 3.18)
project(litcache LANGUAGES CXX)
include(CheckCXXCompilerFlag)

# Only on Linux does a library loaded after PyTorch share its OpenMP threads; elsewhere two runtimes would clash.
# Without OpenMP, the kernels keep threads of their own (csrc/team.h).
if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  find_package(OpenMP)
endif()
find_package(Threads REQUIRED)

# Left free, Clang fuses a * b - c * d one way in one kernel and the other way in the next, so that a row's result
# depends on its batch. "on" fuses only within an expression, but to GCC before version 14 it means "off".
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  set(contraction on)
else()
  set(contraction fast)
endif()

function(add_kernels instruction_set)
  set(target kernels_${instruction_set})
  string(TOUPPER ${instruction_set} macro)
  add_library(${target} MODULE litcache/ops/csrc/library.cpp)
  set_target_properties(${target} PROPERTIES PREFIX "lib" SUFFIX ".so" CXX_VISIBILITY_PRESET hidden)
  target_compile_features(${target} PRIVATE cxx_std_17)
  target_compile_definitions(${target} PRIVATE LITCACHE_${macro})
  target_compile_options(${target} PRIVATE -O2 -Wall -Wextra -ffp-contract=${contraction} -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(${target} PRIVATE Threads::Threads $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  install(TARGETS ${target} DESTINATION litcache/ops)
endfunction()

# An older compiler leaves out only the builds that it does not know.
function(add_kernels_if_known instruction_set)
  list(JOIN ARGN " " flags)
  check_cxx_compiler_flag("${flags}" compiles_${instruction_set})
  if(compiles_${instruction_set})
    add_kernels(${instruction_set} ${ARGN})
  endif()
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avx2 ${avx2})
  add_kernels_if_known(avx_vnni ${avx2} -mavxvnni)
  add_kernels_if_known(avx512 ${avx2} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernels(neon)
  add_kernels_if_known(neon_dot -march=armv8.2-a+dotprod)
endif()
