// Runs a list of calls in order, inside one parallel region.
//
// There is no barrier: a call is over when its tasks are, so a thread that the system has paused holds the others
// up only while it has a task in hand. Each thread starts on its own run of adjacent tasks, which keeps its
// reads sequential, and then helps with the others'.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "team.h"
#include "vec.h"

namespace litcache {

struct Call {
  void (*run)(const void* arguments, Int task, float* scratch);
  const void* arguments;
  Plan plan;
};

// A decaying state drifts into subnormal numbers, which many x86 cores handle a hundred times slower.
struct FlushSubnormals {
#if defined(__x86_64__)
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

// The weights that a thread will read next. It prefetches them while it waits, when the memory would else be idle.
struct NextWeights {
  static constexpr Int kMostBytes = 256 << 10, kBytesAtOnce = 1024;  // half of a small L2 cache
  const char *next = nullptr, *end = nullptr;

  NextWeights() = default;
  NextWeights(const Plan& plan, int thread, int threads) {
    const char* all = static_cast<const char*>(plan.streamed);
    next = all + plan.streamed_bytes * ceil_div(plan.tasks * thread, threads) / plan.tasks;
    end = next + std::min({kMostBytes, plan.streamed_bytes / threads, all + plan.streamed_bytes - next});
  }

  // Returns false if there was nothing left.
  bool prefetch_some() {
    if (next == end) return false;
    const Int bytes = std::min<Int>(kBytesAtOnce, end - next);
    for (Int line = 0; line < bytes; line += 64) __builtin_prefetch(next + line, 0, 2);
    next += bytes;
    return true;
  }
};

inline void wait_until(const std::atomic<Int>& counter, Int target, NextWeights& weights) {
  for (int spins = 0; counter.load(std::memory_order_acquire) < target;) {
    if (weights.prefetch_some()) continue;
    if (spins == 2000) {
      std::this_thread::yield();
      continue;
    }
    ++spins;
#if defined(__x86_64__)
    _mm_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
}

inline void run_calls(const std::vector<Call>& calls, int threads) {
  struct alignas(64) Counter {
    std::atomic<Int> value{0};
  };
  struct alignas(64) Line {
    float values[16];
  };
  Int lines = 1;
  for (const Call& call : calls) lines = std::max(lines, ceil_div(call.plan.scratch, 16));
  static thread_local std::vector<Line> kept_scratch;
  if (Int(kept_scratch.size()) < lines * threads) kept_scratch.resize(lines * threads);
  Line* const scratch = kept_scratch.data();
  // For each call: the tasks claimed from each thread's run, then the tasks finished.
  std::vector<Counter> counters(calls.size() * (threads + 1));

  in_parallel(threads, [&](int thread) {
    [[maybe_unused]] const FlushSubnormals flush;
    Counter* claimed = counters.data();
    float* const own_scratch = reinterpret_cast<float*>(scratch + thread * lines);
    auto streaming = calls.begin();  // the next call that streams weights
    NextWeights next_weights;
    for (auto first = calls.begin(), end = first; first != calls.end(); first = end) {
      // A run of calls with one task each is one task, so that its data stays with one core.
      const Int tasks = first->plan.tasks;
      for (++end; tasks == 1 && end != calls.end() && end->plan.tasks == 1;) ++end;
      Int finished = 0;
      for (int i = 0; i < threads; ++i) {
        const int owner = (thread + i) % threads;
        const Int begin = ceil_div(tasks * owner, threads);
        const Int count = ceil_div(tasks * (owner + 1), threads) - begin;
        auto& next = claimed[owner].value;
        for (Int task; next.load(std::memory_order_relaxed) < count &&
                       (task = next.fetch_add(1, std::memory_order_relaxed)) < count;
             ++finished) {
          for (auto call = first; call != end; ++call) call->run(call->arguments, begin + task, own_scratch);
        }
      }
      if (finished) claimed[threads].value.fetch_add(finished, std::memory_order_release);
      if (streaming < end) {
        streaming = std::find_if(end, calls.end(), [](const Call& call) { return call.plan.streamed; });
        next_weights = streaming == calls.end() ? NextWeights() : NextWeights(streaming->plan, thread, threads);
      }
      wait_until(claimed[threads].value, tasks, next_weights);
      claimed += threads + 1;
    }
  });
}

}  // namespace litcache
