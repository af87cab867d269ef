// The entry point that XLA calls on a CPU. It uses the C interface, as the C++ one takes seconds to compile.
// The including text defines run_group, the SLOTS that it needs, and its WORK in statements.

#include <fenv.h>
#include <sched.h>
#include <stdlib.h>

#include "xla/ffi/api/c_api.h"

static const long WORK_FOR_A_THREAD = 100000;

// Threads take groups of rows from it until none is left. A helper that starts late finds none, and only lets go of it.
struct Job {
  void* buffers[BUFFERS];
  fenv_t rounding;
  long count, groups, batch, taken, finished, holders;
  long rows[];
};

struct Slots {
  float* memory = (float*)aligned_alloc(64, (4L * WIDTH * SLOTS + 63) / 64 * 64);
  ~Slots() { free(memory); }
};

static void work_on(Job* job) {
  static thread_local Slots slots;
  for (long first; (first = __atomic_fetch_add(&job->taken, job->batch, __ATOMIC_RELAXED)) < job->groups;) {
    const long end = min_(first + job->batch, job->groups);
    for (long number = first; number < end; number++) {
      Group group = {job->buffers};
      for (int l = 0; l < WIDTH; l++) group.rows[l] = job->rows[min_(number * WIDTH + l, job->count - 1)];
      group.in_order = (number + 1) * WIDTH <= job->count && group.rows[WIDTH - 1] - group.rows[0] == WIDTH - 1;
      run_group(slots.memory, group);
    }
    __atomic_fetch_add(&job->finished, end - first, __ATOMIC_RELEASE);
  }
}

static void let_go(Job* job) {
  if (__atomic_sub_fetch(&job->holders, 1, __ATOMIC_ACQ_REL) == 0) free(job);
}

static void help(void* data) {
  fenv_t own;
  fegetenv(&own);
  fesetenv(&((Job*)data)->rounding);  // so that every thread treats tiny numbers alike
  work_on((Job*)data);
  fesetenv(&own);
  let_go((Job*)data);
}

static bool failed(const XLA_FFI_Api* api, XLA_FFI_Error* error) {
  XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  if (error) api->XLA_FFI_Error_Destroy(&args);
  return error;
}

static void call_helpers(XLA_FFI_CallFrame* frame, Job* job) {
  int64_t threads = min_(job->groups, job->groups * WORK / WORK_FOR_A_THREAD);
  int64_t pool = 1;
  XLA_FFI_ThreadPool_NumThreads_Args size = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame->ctx, &pool};
  if (threads < 2 || failed(frame->api, frame->api->XLA_FFI_ThreadPool_NumThreads(&size))) return;
  for (int helper = 1; helper < min_(threads, pool); helper++) {
    XLA_FFI_ThreadPool_Schedule_Args task = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr, frame->ctx, help, job};
    __atomic_add_fetch(&job->holders, 1, __ATOMIC_RELAXED);
    if (failed(frame->api, frame->api->XLA_FFI_ThreadPool_Schedule(&task))) let_go(job);
  }
}

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  const int rows = *(int*)((XLA_FFI_Buffer*)frame->args.args[0])->data;
  Job* job = (Job*)malloc(sizeof(Job) + rows * sizeof(long));
  for (int k = 0; k < BUFFERS; k++) {
    void* buffer = k < frame->args.size ? frame->args.args[k] : frame->rets.rets[k - frame->args.size];
    job->buffers[k] = ((XLA_FFI_Buffer*)buffer)->data;
  }
  job->count = job->taken = job->finished = 0;
  for (int row = 0; row < rows; row++)
    if (((bool*)job->buffers[1])[row]) job->rows[job->count++] = row;
  job->groups = (job->count + WIDTH - 1) / WIDTH;
  job->batch = 1 + WORK_FOR_A_THREAD / 4 / WORK;
  job->holders = 1;
  fegetenv(&job->rounding);
  call_helpers(frame, job);
  work_on(job);
  while (__atomic_load_n(&job->finished, __ATOMIC_ACQUIRE) < job->groups) sched_yield();
  let_go(job);
  return nullptr;
}
