#include "handlers.h"

#include <algorithm>
#include <vector>

#include "common/cudnn_call.h"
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

// cuDNN indexes in 32 bits, so it gets the rows in pieces of up to this many elements.
constexpr int64_t kMaxElements = 1 << 30;
constexpr int64_t kWarmUpElements = 1 << 20;

// Launches a pass, given the piece's descriptor and the address of each array.
using Pass = void (*)(cudnnHandle_t, cudnnLRNDescriptor_t, cudnnTensorDescriptor_t, double* const*);

void ForwardPass(cudnnHandle_t cudnn, cudnnLRNDescriptor_t window, cudnnTensorDescriptor_t tensor,
                 double* const* at) {
  JC_CHECK(cudnnLRNCrossChannelForward(cudnn, window, CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, tensor,
                                       at[0], &kZero, tensor, at[1]));
}

void BackwardPass(cudnnHandle_t cudnn, cudnnLRNDescriptor_t window, cudnnTensorDescriptor_t tensor,
                  double* const* at) {
  JC_CHECK(cudnnLRNCrossChannelBackward(cudnn, window, CUDNN_LRN_CROSS_CHANNEL_DIM1, &kOne, tensor,
                                        at[1], tensor, at[2], tensor, at[0], &kZero, tensor,
                                        at[3]));
}

class Plan {
 public:
  Plan(CudnnCall& call, const Problem& problem)
      : channels_(Narrow(problem.shape[1], "the channels")) {
    JC_CHECK(cudnnCreateLRNDescriptor(window_.Receive()));
    JC_CHECK(cudnnSetLRNDescriptor(window_, Narrow(problem.size, "size"), problem.alpha,
                                   problem.beta, problem.k));
    JC_CHECK(cudnnCreateTensorDescriptor(tensor_.Receive()));
    try {
      WarmUp(call, std::min(problem.shape[0], RowsIn(kWarmUpElements)));
    } catch (const OutOfMemory&) {
      // The call itself needs no memory.
    }
  }

  void Run(CudnnCall& call, Pass pass, int64_t rows, std::vector<double*> at) const {
    for (int64_t piece; (piece = std::min(rows, RowsIn(kMaxElements))) > 0; rows -= piece) {
      JC_CHECK(cudnnSetTensor4dDescriptor(tensor_, CUDNN_TENSOR_NHWC, CUDNN_DATA_DOUBLE, 1,
                                          channels_, int(piece), 1));
      pass(call.device.Cudnn(), window_, tensor_, at.data());
      for (double*& address : at) address += piece * channels_;
    }
  }

 private:
  // A first launch loads the kernels.
  void WarmUp(CudnnCall& call, int64_t rows) const {
    const Scratch scratch = call.memory.AllocateForTrial(sizeof(double) * rows * channels_);
    const std::vector at(4, static_cast<double*>(scratch.get()));
    for (Pass pass : {ForwardPass, BackwardPass}) Run(call, pass, rows, at);
  }

  int64_t RowsIn(int64_t elements) const { return std::max<int64_t>(elements / channels_, 1); }

  int channels_;
  Owner<cudnnLRNDescriptor_t, cudnnDestroyLRNDescriptor> window_;
  TensorDescriptor tensor_;
};

// All of an LRN's arrays are alike, and float64.
void Run(CudnnCall& call, Pass pass, std::initializer_list<Buffer> arrays) {
  const Buffer& x = *arrays.begin();
  const Problem problem{ShapeOf(x, "x", 2), call.Attribute<int64_t>("size"),
                        call.Attribute<double>("alpha"), call.Attribute<double>("beta"),
                        call.Attribute<double>("k")};
  call.describe = [problem] {
    return Concat("local_response_norm ", ToString(problem.shape), " size=", problem.size);
  };
  Require(problem == problem, "alpha, beta and k must not be NaN");
  std::vector<double*> at;
  for (const Buffer& array : arrays) {
    RequireType(array, "each array", DataType::F64, problem.shape);
    at.push_back(array.typed_data<double>());
  }
  const Plan& plan = CachedPlan(call.device, problem, [&] { return Plan(call, problem); });
  if (!call.is_initializing) plan.Run(call, pass, problem.shape[0], at);
}

}  // namespace

void Forward(CudnnCall& call) {
  Run(call, ForwardPass, {call.Operands<1>()[0], call.Results<1>()[0]});
}

void Backward(CudnnCall& call) {
  const auto [x, y, dy] = call.Operands<3>();
  Run(call, BackwardPass, {x, y, dy, call.Results<1>()[0]});
}

}  // namespace jax_cudnn::lrn
