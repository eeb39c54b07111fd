#include "common/call.h"

#include <optional>

namespace jax_cudnn {

namespace ffi = xla::ffi;

Scratch Call::Allocate(size_t bytes) const {
  if (bytes == 0) return nullptr;
  // Not `ffi::ScratchAllocator`, which keeps every candidate's workspace until the handler returns.
  const XLA_FFI_Api* api = context_.api();
  XLA_FFI_DeviceMemory_Allocate_Args request{
      XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr, context_.ctx(), bytes, 16, nullptr};
  if (XLA_FFI_Error* error = api->XLA_FFI_DeviceMemory_Allocate(&request)) {
    ffi::internal::DestroyError(api, error);
    throw OutOfMemory(Concat("out of memory: XLA's pool has no ", bytes, " bytes for a workspace"));
  }
  return {request.data, [api, context = request.ctx, bytes](void* data) {
            XLA_FFI_DeviceMemory_Free_Args request{XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE,
                                                   nullptr, context, bytes, data};
            if (XLA_FFI_Error* error = api->XLA_FFI_DeviceMemory_Free(&request)) {
              ffi::internal::DestroyError(api, error);
            }
          }};
}

std::unique_ptr<ffi::Ffi> Bind(void (*body)(Call&)) {
  const auto guarded = [body](auto... frame) {
    std::optional<Call> call;
    const auto failure = [&](ffi::ErrorCode code, const std::exception& error) {
      const auto problem = call && call->describe ? ", in " + call->describe() : "";
      return ffi::Error(code, Concat("jax_cudnn: ", error.what(), problem));
    };
    try {
      body(call.emplace(frame...));
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return failure(ffi::ErrorCode::kInvalidArgument, error);
    } catch (const OutOfMemory& error) {
      return failure(ffi::ErrorCode::kResourceExhausted, error);
    } catch (const std::exception& error) {
      return failure(ffi::ErrorCode::kInternal, error);
    }
  };
  // No handler is marked as fit for XLA's command buffers: a replay would bypass the device's lock.
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<cudaStream_t>>()
      .Ctx<ffi::Context>()
      .Attrs()
      .RemainingArgs()
      .RemainingRets()
      .To(guarded);
}

}  // namespace jax_cudnn
