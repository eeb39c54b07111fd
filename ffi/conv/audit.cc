#include "conv/audit.h"

#include <algorithm>
#include <vector>

#include "conv/probe.h"

namespace jax_cudnn::conv {
namespace {

// Copies to the last axes of a probe, and puts `absent` in those before.
void CopySpatial(std::span<const int64_t> values, int64_t absent, int64_t (&axes)[Probe::kAxes]) {
  std::ranges::fill(axes, absent);
  std::ranges::copy_backward(values, std::end(axes));
}

Probe ProbeOf(const Problem& problem) {
  const auto tensor = [&](Shape shape) {
    shape.insert(shape.begin() + 2, Probe::kAxes - shape.size(), 1);
    Probe::Tensor tensor;
    std::ranges::copy(shape, tensor.sizes);
    std::ranges::copy(problem.StridesOf(shape), tensor.strides);
    return tensor;
  };
  Probe probe{.pass = problem.pass,
              .dtype = ToCudnn(problem.dtype),
              .x = tensor(problem.x),
              .w = tensor(problem.w),
              .y = tensor(problem.y),
              .stride = {},
              .dilation = {},
              .pad_before = {},
              .bias = problem.bias,
              .residual = problem.residual,
              .relu = problem.relu};
  CopySpatial(problem.stride, 1, probe.stride);
  CopySpatial(problem.dilation, 1, probe.dilation);
  CopySpatial(problem.pad_before, 0, probe.pad_before);
  return probe;
}

// From XLA's pool or, since a large model may fill that, from beside it. Null if both are full.
Scratch AllocateAnywhere(Call& call, size_t bytes) {
  try {
    return call.Allocate(bytes);
  } catch (const OutOfMemory&) {
    void* data = nullptr;
    if (cudaMalloc(&data, bytes) == cudaSuccess) return {data, cudaFree};
    cudaGetLastError();
    return nullptr;
  }
}

}  // namespace

bool IsProvenWrong(Call& call, const Problem& problem, Addresses at,
                   const std::function<void(const Addresses&)>& launch) {
  struct Array {
    Probe::Role role;
    void** address;
    int64_t count;
  };
  std::vector<Array> operands = {{Probe::kY, &at.y, Elements(problem.y)},
                                 {Probe::kX, &at.x, Elements(problem.x)},
                                 {Probe::kW, &at.w, Elements(problem.w)}};
  const Array result = operands[static_cast<int>(problem.pass)];
  operands.erase(operands.begin() + static_cast<int>(problem.pass));
  if (problem.bias) operands.push_back({Probe::kBias, &at.bias, problem.y[1]});
  if (problem.residual) operands.push_back({Probe::kResidual, &at.residual, Elements(problem.y)});

  const size_t width = xla::ffi::ByteWidth(problem.dtype);
  const auto room_for = [&](const Array& array) { return (array.count * width / 256 + 1) * 256; };
  size_t bytes = sizeof(bool);
  for (const Array& operand : operands) bytes += room_for(operand);
  const Scratch memory = AllocateAnywhere(call, bytes);
  if (!memory) return false;

  const Probe probe = ProbeOf(problem);
  const cudaStream_t stream = call.device.stream();
  char* next = static_cast<char*>(memory.get());
  for (const Array& operand : operands) {
    FillOperand(probe, operand.role, *operand.address = next, operand.count, stream);
    next += room_for(operand);
  }
  // NaNs, so that an element which is left unwritten shows.
  JC_CHECK(cudaMemsetAsync(*result.address, 0xff, result.count * width, stream));
  launch(at);

  bool is_wrong = false;
  JC_CHECK(cudaMemsetAsync(next, 0, sizeof(bool), stream));
  CheckResult(probe, *result.address, reinterpret_cast<bool*>(next), stream);
  JC_CHECK(cudaMemcpyAsync(&is_wrong, next, sizeof(bool), cudaMemcpyDeviceToHost, stream));
  JC_CHECK(cudaStreamSynchronize(stream));
  return is_wrong;
}

}  // namespace jax_cudnn::conv
