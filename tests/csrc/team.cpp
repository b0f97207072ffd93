// Checks the kernels' own threads, those that stand in for OpenMP's. test_team.py builds and runs it.
#include "team.h"

#include <sys/wait.h>
#include <unistd.h>

#include <cassert>

using namespace std::chrono_literals;
using litcache::in_parallel;

// A run that ends only when all its threads have come. Returns how many runs each has been in, this one included.
std::vector<int> meet(int threads) {
  static thread_local int runs = 0;
  std::vector<int> runs_of(threads);
  std::atomic<int> arrived{0};
  in_parallel(threads, [&](int thread) {
    runs_of.at(thread) = ++runs;
    ++arrived;
    while (arrived < threads) std::this_thread::yield();
  });
  return runs_of;
}

void threads_last_and_wake_from_sleep() {
  assert((meet(3) == std::vector{1, 1, 1}));
  assert((meet(2) == std::vector{2, 2}));
  std::this_thread::sleep_for(50ms);
  assert((meet(4) == std::vector{3, 3, 2, 1}));
}

// Runs so short that helpers often come too late. None may touch a run that has returned.
void all_work_is_done_on_return() {
  for (int run = 0; run < 2000; ++run) {
    std::vector<int> done(run % 50);
    std::atomic<size_t> next{0};
    in_parallel(1 + run % 4, [&](int) {
      for (size_t task; (task = next++) < done.size();) ++done[task];
    });
    assert(done == std::vector<int>(run % 50, 1));
  }
}

// One caller's run goes on until another's is over. The second caller's helpers end with it.
void two_callers_do_not_wait_for_each_other() {
  in_parallel(2, [](int thread) {
    if (thread == 0) std::thread([] { assert((meet(3) == std::vector{1, 1, 1})); }).join();
  });
}

void a_forked_child_gets_new_helpers() {
  meet(3);
  const pid_t child = fork();
  if (child == 0) {
    alarm(200);
    std::exit(meet(3)[2] == 1 ? 0 : 1);
  }
  int status;
  assert(waitpid(child, &status, 0) == child && status == 0);
  assert(meet(3)[2] > 1);
}

int main() {
  threads_last_and_wake_from_sleep();
  all_work_is_done_on_return();
  two_callers_do_not_wait_for_each_other();
#if !defined(__SANITIZE_THREAD__)  // which allows no threads after a fork
  a_forked_child_gets_new_helpers();
#endif
}
