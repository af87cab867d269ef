// A handler that calls a kernel's handler, and keeps a copy of what some rows were given and what they got.
// The including text defines INPUTS, ARRAYS, the bytes of a row of each array as SIZES and of all as RECORD,
// FIRST_BUFFER, the CAPACITY in records, and the INTERVAL and RAMP that say how many rows are sampled.

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

struct Pick {
  long row;
  char* record;
};

static XLA_FFI_Handler* kernel;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;  // each device calls from a thread of its own
static bool is_open;
static long seen;     // active rows so far
static long next;     // the number of the next one to sample
static long offered;  // records since the last were taken
static char* records[CAPACITY];

static long least(long a, long b) { return a < b ? a : b; }

static long scrambled(unsigned long x) {
  x = (x + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 32) * 0x9e3779b97f4a7c15;
  return x >> 24;
}

// The gaps are uneven, or they would keep to one row of a batch, or to one moment of an episode.
static long gap() { return 1 + scrambled(seen) % (2 * least(1 + seen / RAMP, INTERVAL) - 1); }

static void copy_arrays(XLA_FFI_CallFrame* frame, Pick pick, bool outputs) {
  char* place = pick.record;
  for (int k = 0; k < ARRAYS; place += SIZES[k++]) {
    if ((k >= INPUTS) != outputs || !SIZES[k]) continue;
    void* buffer = outputs ? frame->rets.rets[k - INPUTS] : frame->args.args[FIRST_BUFFER + k];
    memcpy(place, (char*)((XLA_FFI_Buffer*)buffer)->data + pick.row * SIZES[k], SIZES[k]);
  }
}

// Once there is no room, each record has the same chance to be among those that are kept.
static void keep(char* record) {
  const long place = offered < CAPACITY ? offered : scrambled(offered) % (offered + 1);
  if (!is_open || place >= CAPACITY) {
    free(record);
  } else {
    free(records[place]);
    records[place] = record;
  }
  offered += is_open;
}

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) return kernel(frame);
  const int rows = *(int*)((XLA_FFI_Buffer*)frame->args.args[0])->data;
  const bool* active = (bool*)((XLA_FFI_Buffer*)frame->args.args[1])->data;
  Pick picks[CAPACITY];
  long count = 0;
  pthread_mutex_lock(&lock);
  for (int row = 0; is_open && row < rows; row++) {
    if (!active[row] || seen++ < next) continue;
    next += gap();
    if (count < CAPACITY) picks[count++] = {row, (char*)malloc(RECORD)};
    else picks[scrambled(seen) % CAPACITY].row = row;
  }
  pthread_mutex_unlock(&lock);

  for (long n = 0; n < count; n++) copy_arrays(frame, picks[n], false);
  XLA_FFI_Error* error = kernel(frame);
  for (long n = 0; n < count; n++) {
    copy_arrays(frame, picks[n], true);
    pthread_mutex_lock(&lock);
    keep(picks[n].record);
    pthread_mutex_unlock(&lock);
  }
  return error;
}

extern "C" long waiting() {
  pthread_mutex_lock(&lock);
  const long count = least(offered, CAPACITY);
  pthread_mutex_unlock(&lock);
  return count;
}

// Move the records to `into`, which has room for CAPACITY or is null -> how many there were.
extern "C" long take(char* into) {
  pthread_mutex_lock(&lock);
  const long count = least(offered, CAPACITY);
  for (long n = 0; n < count; n++) {
    if (into) memcpy(into + n * RECORD, records[n], RECORD);
    free(records[n]);
    records[n] = nullptr;
  }
  offered = 0;
  pthread_mutex_unlock(&lock);
  return count;
}

extern "C" void open_tap(XLA_FFI_Handler* tapped) {
  pthread_mutex_lock(&lock);
  kernel = tapped;
  seen = next = 0;
  is_open = true;
  pthread_mutex_unlock(&lock);
}

// A program that outlives its guard still runs the kernel.
extern "C" void close_tap() {
  pthread_mutex_lock(&lock);
  is_open = false;
  pthread_mutex_unlock(&lock);
  take(nullptr);
}
