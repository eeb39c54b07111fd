// One call from XLA, as a handler sees it.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/device.h"
#include "common/error.h"
#include "common/memory.h"
#include "common/tensor.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cudnn {

// Each handler is called in both stages. In the first its buffers have types, but no addresses.
class Call {
 public:
  Call(Stage stage, cudaStream_t stream, xla::ffi::Context context, xla::ffi::Dictionary attributes,
       xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results)
      : is_initializing(stage == Stage::kInitialize),
        device(stream, stage),
        memory(device, context),
        attributes_(attributes),
        operands_(operands),
        results_(results) {}

  template <size_t kCount>
  std::array<Buffer, kCount> Operands() const {
    Require(operands_.size() == kCount, "expected ", kCount, " operands, got ", operands_.size());
    return Gather<kCount>([&](size_t i) { return Unwrap(operands_.get<Buffer>(i), "an operand"); });
  }

  template <size_t kCount>
  std::array<Buffer, kCount> Results() const {
    Require(results_.size() == kCount, "expected ", kCount, " results, got ", results_.size());
    return Gather<kCount>([&](size_t i) { return *Unwrap(results_.get<Buffer>(i), "a result"); });
  }

  template <typename T>
  T Attribute(std::string_view name) const {
    return Unwrap(attributes_.get<T>(name), name);
  }

  const bool is_initializing;
  Device device;
  Memory memory;
  // Set once the problem is known, so that an error can name it.
  std::function<std::string()> describe;

 private:
  template <typename T>
  static T Unwrap(xla::ffi::ErrorOr<T> value, std::string_view name) {
    if (!value.has_value()) Require(false, "can't read ", name, ": ", value.error().message());
    return *value;
  }

  template <size_t kCount, typename Get>
  static std::array<Buffer, kCount> Gather(Get get) {
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return std::array<Buffer, kCount>{get(kIndex)...};
    }(std::make_index_sequence<kCount>());
  }

  xla::ffi::Dictionary attributes_;
  xla::ffi::RemainingArgs operands_;
  xla::ffi::RemainingRets results_;
};

// Makes `body` callable by XLA. No exception gets past the result.
std::unique_ptr<xla::ffi::Ffi> Bind(void (*body)(Call&), Stage stage);

}  // namespace jax_cudnn
