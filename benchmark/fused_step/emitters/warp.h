// A CPU playing a warp, for tests. Each lane is a coroutine that runs alone until it must wait for the others,
// so a missing SYNC gives a wrong result here, where a GPU might hide it.

#include <ucontext.h>

#include <functional>
#include <vector>

static thread_local ucontext_t scheduler, lanes[LANES];
static thread_local int running, unfinished;
static thread_local std::function<void(int)> job;

#define SYNC swapcontext(&lanes[running], &scheduler)

template <class T> static T from_lane(T x, int lane) {
  static thread_local T offered[LANES];
  offered[running] = x;
  SYNC;
  x = offered[lane];
  SYNC;
  return x;
}

static void start_lane() {
  job(running);
  unfinished--;
}

static void on_all_lanes(std::function<void(int)> work) {
  const size_t stack_size = 1 << 20;
  static thread_local std::vector<char> stacks(LANES * stack_size);
  job = work;
  for (int lane = 0; lane < LANES; lane++) {
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack.ss_sp = &stacks[lane * stack_size];
    lanes[lane].uc_stack.ss_size = stack_size;
    lanes[lane].uc_link = &scheduler;
    makecontext(&lanes[lane], start_lane, 0);
  }
  for (unfinished = LANES; unfinished;)
    for (running = 0; running < LANES; running++) swapcontext(&scheduler, &lanes[running]);
}
