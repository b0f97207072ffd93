// The threads that share a run.
//
// `in_parallel` calls work(0) in the calling thread, and work(n) in each other thread that comes in time. Any of those
// may stay away, so work(0) must be able to finish the run alone.
//
// With OpenMP they are PyTorch's own team. Without it, each calling thread keeps a team of its own for as long as it
// lives, so two models never wait for each other.
#pragma once

#if defined(_OPENMP)
#include <omp.h>
#else
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>
#endif

namespace litcache {

#if defined(_OPENMP)

template <class Work>
void in_parallel(int threads, Work work) {
#pragma omp parallel num_threads(threads)
  work(omp_get_thread_num());
}

#else

// A lasting thread, which does its part of each run that it is invited to in time.
class Helper {
 public:
  using Work = std::function<void(int)>;

  explicit Helper(int number) : thread_([this, number] { serve(number); }) {}

  ~Helper() {
    announce(State::dismissed);
    thread_.join();
  }

  void invite(const Work& work) {
    work_ = &work;
    announce(State::invited);
  }

  // Takes the invitation back. It waits only for work that has begun, so a helper that is slow to wake delays no one.
  void withdraw() {
    State expected = State::invited;
    if (state_.compare_exchange_strong(expected, State::idle)) return;
    while (state_ != State::idle) std::this_thread::yield();
  }

 private:
  enum class State { idle, invited, working, dismissed };

  // An idle helper spins for this long, which is more than Python takes between two steps, and then sleeps. Waking it
  // takes as long as several kernels.
  static constexpr std::chrono::milliseconds kStaysAwake{2};

  void announce(State state) {
    const std::lock_guard lock(mutex_);
    state_ = state;
    wake_.notify_one();
  }

  void serve(int number) {
    while (state_ != State::dismissed) {
      State expected = State::invited;
      if (state_.compare_exchange_strong(expected, State::working)) {
        (*work_)(number);
        state_ = State::idle;
      }
      wait_while_idle();
    }
  }

  void wait_while_idle() {
    const auto bedtime = std::chrono::steady_clock::now() + kStaysAwake;
    while (std::chrono::steady_clock::now() < bedtime) {
      if (state_ != State::idle) return;
      std::this_thread::yield();
    }
    std::unique_lock lock(mutex_);
    if (state_ == State::idle) wake_.wait(lock);  // no loop: after any wake, `serve` has it spin again
  }

  std::atomic<State> state_{State::idle};
  const Work* work_ = nullptr;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::thread thread_;  // last, since it uses the others
};

inline thread_local std::vector<std::unique_ptr<Helper>> helpers;

// Only the thread that forks lives on in the child. Its helpers cannot be joined there, so they are abandoned.
inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] {
  for (auto& helper : helpers) static_cast<void>(helper.release());
  helpers.clear();
});

inline void in_parallel(int threads, const Helper::Work& work) {
  try {
    for (int number = helpers.size() + 1; number < threads; ++number) {
      helpers.push_back(std::make_unique<Helper>(number));
    }
  } catch (const std::system_error&) {  // the system grants no more threads
  }
  const int invited = std::min<int>(threads - 1, helpers.size());
  for (int i = 0; i < invited; ++i) helpers[i]->invite(work);
  work(0);
  for (int i = 0; i < invited; ++i) helpers[i]->withdraw();
}

#endif

}  // namespace litcache
