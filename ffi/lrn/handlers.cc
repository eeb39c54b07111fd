#include "handlers.h"

#include "common/plan_cache.h"

namespace jax_cudnn::lrn {
namespace {

// cuDNN scales its result by the first, and adds the old contents scaled by the second.
constexpr double kOne = 1, kZero = 0;

struct Problem {
  Shape shape;  // [positions, channels]
  int64_t size;
  double alpha, beta, k;

  auto operator<=>(const Problem&) const = default;
};

struct Plan {
  Owner<cudnnLRNDescriptor_t, cudnnDestroyLRNDescriptor> window;
  TensorDescriptor tensor;
};

Plan Build(const Problem& problem) {
  const Shape& shape = problem.shape;
  Narrow(shape[0] * shape[1], "the size of x");
  Plan plan;
  JC_CHECK(cudnnCreateLRNDescriptor(plan.window.Receive()));
  JC_CHECK(cudnnSetLRNDescriptor(plan.window, Narrow(problem.size, "size"), problem.alpha,
                                 problem.beta, problem.k));
  JC_CHECK(cudnnCreateTensorDescriptor(plan.tensor.Receive()));
  JC_CHECK(cudnnSetTensor4dDescriptor(plan.tensor, CUDNN_TENSOR_NHWC, CUDNN_DATA_DOUBLE, 1,
                                      int(shape[1]), int(shape[0]), 1));
  return plan;
}

// All of an LRN's arrays are alike, and float64.
const Plan& PlanFor(Call& call, std::initializer_list<Buffer> arrays) {
  const Buffer& x = *arrays.begin();
  const Problem problem{ShapeOf(x, "x", 2), call.Attribute<int64_t>("size"),
                        call.Attribute<double>("alpha"), call.Attribute<double>("beta"),
                        call.Attribute<double>("k")};
  call.describe = [problem] {
    return Concat("local_response_norm ", ToString(problem.shape), " size=", problem.size);
  };
  Require(problem == problem, "alpha, beta and k must not be NaN");
  for (const Buffer& array : arrays) RequireType(array, "each array", DataType::F64, problem.shape);
  return CachedPlan(call.device, problem, [&] { return Build(problem); });
}

}  // namespace

void Forward(Call& call) {
  const auto [x] = call.Operands<1>();
  const auto [y] = call.Results<1>();
  const Plan& plan = PlanFor(call, {x, y});
  JC_CHECK(cudnnLRNCrossChannelForward(call.device.Cudnn(), plan.window,
                                       CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, plan.tensor,
                                       x.untyped_data(), &kZero, plan.tensor, y.untyped_data()));
}

void Backward(Call& call) {
  const auto [x, y, dy] = call.Operands<3>();
  const auto [dx] = call.Results<1>();
  const Plan& plan = PlanFor(call, {x, y, dy, dx});
  JC_CHECK(cudnnLRNCrossChannelBackward(
      call.device.Cudnn(), plan.window, CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, plan.tensor,
      y.untyped_data(), plan.tensor, dy.untyped_data(), plan.tensor, x.untyped_data(), &kZero,
      plan.tensor, dx.untyped_data()));
}

}  // namespace jax_cudnn::lrn
