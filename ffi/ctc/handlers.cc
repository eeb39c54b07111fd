#include "handlers.h"

#include "common/plan_cache.h"
#include "common/tuning.h"
#include "ctc/kernels.h"

namespace jax_cudnn::ctc {
namespace {

// Told of fewer labels, cuDNN writes past the end of its shared memory.
constexpr int kFewestLabels = 15;

struct Problem {
  Shape scores;  // [time, batch, classes]
  int64_t max_labels;
  bool deterministic;

  auto operator<=>(const Problem&) const = default;

  std::string ToString() const {
    return Concat("ctc_loss scores=", jax_cudnn::ToString(scores), " labels=", max_labels);
  }
};

struct Plan {
  Owner<cudnnCTCLossDescriptor_t, cudnnDestroyCTCLossDescriptor> loss;
  TensorDescriptor scores;
  cudnnCTCLossAlgo_t algorithm;
  size_t workspace_bytes;
};

Plan Build(Device& device, const Problem& problem) {
  Plan plan;
  plan.scores = DescribeTensor(DataType::F32, problem.scores);
  plan.algorithm = problem.deterministic ? CUDNN_CTC_LOSS_ALGO_DETERMINISTIC
                                         : CUDNN_CTC_LOSS_ALGO_NON_DETERMINISTIC;
  JC_CHECK(cudnnCreateCTCLossDescriptor(plan.loss.Receive()));
  JC_CHECK(cudnnSetCTCLossDescriptor_v9(
      plan.loss, CUDNN_DATA_FLOAT, CUDNN_LOSS_NORMALIZATION_SOFTMAX, CUDNN_CTC_ZERO_OOB_GRADIENTS,
      std::max(Narrow(problem.max_labels, "the number of labels"), kFewestLabels)));
  JC_CHECK(cudnnGetCTCLossWorkspaceSize_v8(device.Cudnn(), plan.algorithm, plan.loss, plan.scores,
                                           plan.scores, &plan.workspace_bytes));
  Report({problem.ToString(),
          device.ordinal(),
          "cudnn",
          problem.deterministic ? "deterministic" : "non_deterministic",
          plan.workspace_bytes,
          {}});
  return plan;
}

}  // namespace

void LossAndGradient(Call& call) {
  const auto [scores, labels, label_counts, frame_counts] = call.Operands<4>();
  const auto [loss, gradient] = call.Results<2>();
  const Problem problem{ShapeOf(scores, "scores", 3), ShapeOf(labels, "labels", 2)[1],
                        call.Attribute<bool>("deterministic")};
  call.describe = [problem] { return problem.ToString(); };
  const int64_t batch = problem.scores[1];
  Require(problem.scores[2] == problem.max_labels + 1,
          "scores must have a class for each label and the blank");
  RequireType(scores, "scores", DataType::F32, problem.scores);
  RequireType(labels, "labels", DataType::S32, {batch, problem.max_labels});
  RequireType(label_counts, "label_counts", DataType::S32, {batch});
  RequireType(frame_counts, "frame_counts", DataType::S32, {batch});
  RequireType(loss, "loss", DataType::F32, {batch});
  RequireType(gradient, "gradient", DataType::F32, problem.scores);
  const Plan& plan = CachedPlan(call.device, problem, [&] { return Build(call.device, problem); });
  const Batch arrays{int(problem.scores[0]),         int(batch),
                     int(problem.scores[2]),         int(problem.max_labels),
                     scores.typed_data<float>(),     labels.typed_data<int>(),
                     label_counts.typed_data<int>(), frame_counts.typed_data<int>(),
                     loss.typed_data<float>(),       gradient.typed_data<float>()};
  const Scratch integers = call.Allocate(sizeof(int) * batch * (problem.max_labels + 2));
  const Scratch workspace =
      call.Allocate(std::max(plan.workspace_bytes, RescueWorkspaceBytes(arrays)));
  int* const first = static_cast<int*>(integers.get());
  const Packed packed{first + 2 * batch, first, first + batch};
  Pack(arrays, packed, call.device.stream());
  JC_CHECK(cudnnCTCLoss_v8(call.device.Cudnn(), plan.algorithm, plan.loss, plan.scores,
                           arrays.log_probabilities, packed.labels, packed.label_counts,
                           packed.frame_counts, arrays.loss, plan.scores, arrays.gradient,
                           plan.workspace_bytes, workspace.get()));
  Rescue(arrays, static_cast<double*>(workspace.get()), call.device.stream());
}

}  // namespace jax_cudnn::ctc
