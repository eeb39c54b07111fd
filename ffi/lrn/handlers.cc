#include "handlers.h"

#include "common/plan_cache.h"

namespace jax_cudnn::lrn {
namespace {

struct Problem {
  DataType dtype;
  Shape shape;  // [positions, channels]
  int64_t size;
  double alpha, beta, k;

  auto operator<=>(const Problem&) const = default;
};

struct Plan {
  Owner<cudnnLRNDescriptor_t, cudnnDestroyLRNDescriptor> window;
  TensorDescriptor tensor;
  // cuDNN scales its result by the first, and adds the old contents scaled by the second.
  const void *one, *zero;
};

Plan Build(const Problem& problem) {
  static constexpr float kFloats[] = {1, 0};
  static constexpr double kDoubles[] = {1, 0};
  const Shape& shape = problem.shape;
  Narrow(shape[0] * shape[1], "the size of x");
  Plan plan;
  JC_CHECK(cudnnCreateLRNDescriptor(plan.window.Receive()));
  JC_CHECK(cudnnSetLRNDescriptor(plan.window, Narrow(problem.size, "size"), problem.alpha,
                                 problem.beta, problem.k));
  JC_CHECK(cudnnCreateTensorDescriptor(plan.tensor.Receive()));
  JC_CHECK(cudnnSetTensor4dDescriptor(plan.tensor, CUDNN_TENSOR_NHWC, ToCudnn(problem.dtype), 1,
                                      int(shape[1]), int(shape[0]), 1));
  const auto set_scales = [&](const auto* scales) { plan.one = scales, plan.zero = scales + 1; };
  problem.dtype == DataType::F64 ? set_scales(kDoubles) : set_scales(kFloats);
  return plan;
}

// All of an LRN's arrays are alike.
const Plan& PlanFor(Call& call, std::initializer_list<Buffer> arrays) {
  const Buffer& x = *arrays.begin();
  const Problem problem{x.element_type(),
                        ShapeOf(x, "x", 2),
                        call.Attribute<int64_t>("size"),
                        call.Attribute<double>("alpha"),
                        call.Attribute<double>("beta"),
                        call.Attribute<double>("k")};
  call.describe = [problem] {
    return Concat("local_response_norm ", ToString(problem.dtype), ToString(problem.shape),
                  " size=", problem.size);
  };
  Require(problem == problem, "alpha, beta and k must not be NaN");
  for (const Buffer& array : arrays) RequireType(array, "each array", problem.dtype, problem.shape);
  return CachedPlan(call.device, problem, [&] { return Build(problem); });
}

}  // namespace

void Forward(Call& call) {
  const auto [x] = call.Operands<1>();
  const auto [y] = call.Results<1>();
  const Plan& plan = PlanFor(call, {x, y});
  JC_CHECK(cudnnLRNCrossChannelForward(call.device.Cudnn(), plan.window,
                                       CUDNN_LRN_CROSS_CHANNEL_DIM1, plan.one, plan.tensor,
                                       x.untyped_data(), plan.zero, plan.tensor, y.untyped_data()));
}

void Backward(Call& call) {
  const auto [x, y, dy] = call.Operands<3>();
  const auto [dx] = call.Results<1>();
  const Plan& plan = PlanFor(call, {x, y, dy, dx});
  JC_CHECK(cudnnLRNCrossChannelBackward(
      call.device.Cudnn(), plan.window, CUDNN_LRN_CROSS_CHANNEL_DIM1, plan.one, plan.tensor,
      y.untyped_data(), plan.tensor, dy.untyped_data(), plan.tensor, x.untyped_data(), plan.zero,
      plan.tensor, dx.untyped_data()));
}

}  // namespace jax_cudnn::lrn
