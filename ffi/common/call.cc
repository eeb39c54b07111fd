#include "common/call.h"

#include <optional>

namespace jax_cudnn {
namespace {

namespace ffi = xla::ffi;

// The same number as in _extension.py, which says when it changes.
constexpr int64_t kCallFormat = 2;

void CheckFormat(const ffi::Dictionary& attributes) {
  const auto format = attributes.get<int64_t>("format");
  Require(format.has_value() && *format == kCallFormat,
          "this program was made by another version of jax_cudnn; export or compile it again");
}

template <ffi::ExecutionStage kStage>
std::unique_ptr<ffi::Ffi> BindAt(void (*body)(Call&), Stage stage) {
  const auto guarded = [body, stage](cudaStream_t stream, ffi::Context context,
                                     ffi::Dictionary attributes, auto... buffers) {
    std::optional<Call> call;
    const auto failure = [&](ffi::ErrorCode code, const std::exception& error) {
      Device::AbandonRun();
      const auto problem = call && call->describe ? ", in " + call->describe() : "";
      return ffi::Error(code, Concat("jax_cudnn: ", error.what(), problem));
    };
    try {
      CheckFormat(attributes);
      body(call.emplace(stage, stream, context, attributes, buffers...));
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
  return ffi::Ffi::Bind<kStage>()
      .template Ctx<ffi::PlatformStream<cudaStream_t>>()
      .template Ctx<ffi::Context>()
      .Attrs()
      .RemainingArgs()
      .RemainingRets()
      .To(guarded);
}

}  // namespace

std::unique_ptr<ffi::Ffi> Bind(void (*body)(Call&), Stage stage) {
  return stage == Stage::kInitialize ? BindAt<ffi::ExecutionStage::kInitialize>(body, stage)
                                     : BindAt<ffi::ExecutionStage::kExecute>(body, stage);
}

}  // namespace jax_cudnn
