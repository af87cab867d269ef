// The entry point that XLA calls on a CPU. It uses the C interface, as the C++ one takes seconds to compile.

#include "xla/ffi/api/c_api.h"

#if LANES == 1
template <class Work> static void on_all_lanes(Work work) { work(0); }
#endif

extern "C" XLA_FFI_Error* handler(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata* metadata = ((XLA_FFI_Metadata_Extension*)frame->extension_start)->metadata;
    metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return nullptr;
  }
  void* buffers[BUFFERS];
  for (int k = 0; k < BUFFERS; k++) {
    void* buffer = k < frame->args.size ? frame->args.args[k] : frame->rets.rets[k - frame->args.size];
    buffers[k] = ((XLA_FFI_Buffer*)buffer)->data;
  }
  for (int row = 0; row < *(int*)buffers[0]; row++) on_all_lanes([&](int lane) { run_row(row, lane, buffers); });
  return nullptr;
}
