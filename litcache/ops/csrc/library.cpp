// The C interface. This file is compiled once for each instruction set, into a library of its own.
#include <iterator>
#include <new>
#include <string_view>

#include "adapters.h"
#include "attention.h"
#include "basis.h"
#include "convolution.h"
#include "delta.h"
#include "experts.h"
#include "latent.h"
#include "linear.h"
#include "lossless.h"
#include "packed.h"
#include "packing.h"
#include "processor.h"
#include "rowwise.h"
#include "scheduler.h"
#include "screening.h"
#include "state_space.h"

namespace litcache {
namespace {

struct Kernel {
  std::string_view name;
  Int size;
  Plan (*plan)(const void* arguments);
  void (*run)(const void* arguments, Int task, float* scratch);
};

template <class K>
constexpr Kernel kernel(std::string_view name) {
  return {name, sizeof(K), [](const void* k) { return static_cast<const K*>(k)->plan(); },
          [](const void* k, Int task, float* scratch) { static_cast<const K*>(k)->run(task, scratch); }};
}

constexpr Kernel kKernels[] = {
    kernel<Linear>("linear"),
    kernel<StoreKeysAndValues>("store_keys_and_values"),
    kernel<Attention>("attention"),
    kernel<MergeAttention>("merge_attention"),
    kernel<Convolution>("convolution"),
    kernel<LogDecay>("log_decay"),
    kernel<DeltaRule>("delta_rule"),
    kernel<StateSpace>("state_space"),
    kernel<LinearPerHead>("linear_per_head"),
    kernel<EachRow<JoinRotary>>("join_rotary"),
    kernel<Route>("route"),
    kernel<GroupedLinear<Linear>>("grouped_linear"),
    kernel<QuantizeWeights<8>>("quantize_weights_8"),
    kernel<QuantizeWeights<5>>("quantize_weights_5"),
    kernel<QuantizeWeights<4>>("quantize_weights_4"),
    kernel<Interleave>("interleave"),
    kernel<Widen>("widen"),
    kernel<EachRow<PackedLookup>>("packed_lookup"),
    kernel<PackRows>("pack_rows"),
    kernel<PackedLinear>("packed_linear"),
    kernel<GroupedLinear<PackedLinear>>("packed_grouped_linear"),
    kernel<CountExceptions>("count_exceptions"),
    kernel<EncodeLossless>("encode_lossless"),
    kernel<WidenLossless>("widen_lossless"),
    kernel<LosslessLookup>("lossless_lookup"),
    kernel<LosslessLinear>("lossless_linear"),
    kernel<GroupedLinear<LosslessLinear>>("lossless_grouped_linear"),
    kernel<SetBar>("set_bar"),
    kernel<ComputeContenders>("compute_contenders"),
    kernel<EachRow<MixExperts>>("mix_experts"),
    kernel<EachRow<ClampedSwiglu>>("clamped_swiglu"),
    kernel<EachRow<Lookup>>("lookup"),
    kernel<EachRow<Add>>("add"),
    kernel<EachRow<Activate>>("activate"),
    kernel<EachRow<SoftCap>>("soft_cap"),
    kernel<EachRow<Norm, 2>>("norm"),
    kernel<EachRow<Hadamard>>("hadamard"),
    kernel<EachRow<Rotation>>("rotation"),
    kernel<EachRow<Rope>>("rope"),
    kernel<EachRow<ScaleByPosition>>("scale_by_position"),
    kernel<AddProduct>("add_product"),
    kernel<AdaptRows>("adapt_rows"),
    kernel<EachRow<Affine>>("affine"),
    kernel<TransformHeads>("transform_heads"),
    kernel<PrefixAttention>("prefix_attention"),
};

}  // namespace
}  // namespace litcache

#define LITCACHE_EXPORT extern "C" __attribute__((visibility("default")))

using litcache::Int;

// The index of the kernel with this name and this many bytes of arguments, or -1.
LITCACHE_EXPORT Int litcache_find_kernel(const char* name, Int size) {
  for (const auto& kernel : litcache::kKernels) {
    if (kernel.name == name && kernel.size == size) return &kernel - litcache::kKernels;
  }
  return -1;
}

// Runs a program: for each call, a kernel's index and then its arguments. Returns false if memory ran out.
LITCACHE_EXPORT bool litcache_run(const char* program, Int size, int threads) try {
  std::vector<litcache::Call> calls;
  for (const char* cursor = program; cursor < program + size;) {
    const auto& kernel = litcache::kKernels[litcache::read_as<Int>(cursor)];
    cursor += sizeof(Int);
    calls.push_back({kernel.run, cursor, kernel.plan(cursor)});
    cursor += kernel.size;
  }
  litcache::run_calls(calls, threads);
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

// Whether this processor can run the library of that name. Only the portable library is asked.
LITCACHE_EXPORT bool litcache_supports(const char* instruction_set) {
  return litcache::processor_supports(instruction_set);
}
