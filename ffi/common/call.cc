#include "common/call.h"

namespace jax_cudnn {
namespace {

namespace ffi = xla::ffi;

// The same number as in _extension.py, which says when it changes.
constexpr int64_t kCallFormat = 9;

void CheckFormat(const ffi::Dictionary& attributes) {
  const auto format = attributes.get<int64_t>("format");
  Require(format.has_value() && *format == kCallFormat,
          "this program was made by another version of jax_cudnn; export or compile it again");
}

template <ffi::ExecutionStage kStage>
std::unique_ptr<ffi::Ffi> BindAt(void (*body)(Call&), Stage stage, bool fits_command_buffers) {
  const auto guarded = [body, stage](CUstream stream, ffi::Context context,
                                     ffi::Dictionary attributes, auto... buffers) {
    std::function<std::string()> describe;
    Call call(stage, stream, context, attributes, buffers..., describe);
    const auto failure = [&](ffi::ErrorCode code, const std::exception& error) {
      last_stage = Stage::kExecute;  // whatever this thread initializes next is a new run
      const auto problem = describe ? ", in " + describe() : "";
      return ffi::Error(code, Concat("jax_cudnn: ", error.what(), problem));
    };
    try {
      CheckFormat(attributes);
      body(call);
      return ffi::Error::Success();
    } catch (const std::invalid_argument& error) {
      return failure(ffi::ErrorCode::kInvalidArgument, error);
    } catch (const OutOfMemory& error) {
      return failure(ffi::ErrorCode::kResourceExhausted, error);
    } catch (const std::exception& error) {
      return failure(ffi::ErrorCode::kInternal, error);
    }
  };
  auto binding = ffi::Ffi::Bind<kStage>()
                     .template Ctx<ffi::PlatformStream<CUstream>>()
                     .template Ctx<ffi::Context>()
                     .Attrs()
                     .RemainingArgs()
                     .RemainingRets();
  if (fits_command_buffers) return binding.To(guarded, {ffi::Traits::kCmdBufferCompatible});
  return binding.To(guarded);
}

}  // namespace

std::unique_ptr<ffi::Ffi> Bind(void (*body)(Call&), Stage stage, bool fits_command_buffers) {
  return stage == Stage::kInitialize
             ? BindAt<ffi::ExecutionStage::kInitialize>(body, stage, fits_command_buffers)
             : BindAt<ffi::ExecutionStage::kExecute>(body, stage, fits_command_buffers);
}

}  // namespace jax_cudnn
