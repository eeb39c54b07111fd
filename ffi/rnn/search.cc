#include "rnn/search.h"

#include <algorithm>
#include <map>
#include <vector>

#include "common/graph.h"

namespace jax_cudnn::rnn {
namespace {

// A persistent algorithm can win by 10 times or lose by 20, so it is tried on a short prefix.
constexpr int64_t kTrialSteps = 64;
constexpr size_t kMaxRankings = 16384;

struct Trial {
  cudnnRNNAlgo_t algorithm;
  float milliseconds = 0;  // 0 if it was not timed
};

// Best first. These are small and never evicted, so that a rebuilt plan keeps its algorithm.
using Rankings = std::map<std::pair<Problem, bool>, std::vector<Trial>>;

// `persist_dynamic` compiles for seconds and hardly ever wins, so it runs only when named.
std::vector<cudnnRNNAlgo_t> PromisingAlgorithms(const Problem& problem, bool timed) {
  // The persistent ones refuse float64 and projection, and gain nothing in bfloat16. Their tanh is
  // approximate, which costs float32 two of its digits.
  const bool is_loose_float32 = problem.dtype == DataType::F32 && !problem.highest_precision;
  const bool may_persist = (is_loose_float32 || problem.dtype == DataType::F16) &&
                           !problem.IsProjected() && problem.hidden <= 1024;
  const bool sure_to_win = problem.hidden <= 128 && problem.batch <= 32 && problem.steps >= 16;
  if (!may_persist || !(timed || sure_to_win)) return {CUDNN_RNN_ALGO_STANDARD};
  return {CUDNN_RNN_ALGO_PERSIST_STATIC_SMALL_H, CUDNN_RNN_ALGO_PERSIST_STATIC,
          CUDNN_RNN_ALGO_STANDARD};
}

// Runs both passes on scratch buffers, since only that shows whether cuDNN supports an algorithm.
Trial Try(Call& call, const Problem& problem, cudnnRNNAlgo_t algorithm, bool timed) {
  Device& device = call.device;
  const Plan plan(device.Cudnn(), problem, algorithm);
  std::vector<Scratch> buffers;
  std::vector<void*> addresses;
  for (int role = 0; role < kRoleCount; ++role) {
    const bool is_gradient = role >= kDWeights && role <= kDFinalC;
    const size_t bytes = is_gradient && !problem.training ? 0 : plan.Bytes(Role(role));
    addresses.push_back(buffers.emplace_back(call.Allocate(bytes)).get());
    if (bytes) JC_CHECK(cudaMemsetAsync(addresses.back(), 0, bytes, device.stream()));
  }
  const auto step = [&](cudaStream_t stream) {
    plan.Forward(device, stream, addresses);
    if (problem.training) plan.Backward(device, stream, addresses);
  };
  step(device.stream());
  Trial trial{algorithm};
  if (timed) {
    const Graph graph(device, step);
    trial.milliseconds = Time(device.stream(), [&] { graph.Launch(device.stream()); });
  }
  device.Drain();
  return trial;
}

std::vector<Trial> Rank(Call& call, const Problem& problem, bool timed) {
  const auto algorithms = PromisingAlgorithms(problem, timed);
  std::vector<Trial> trials;
  for (cudnnRNNAlgo_t algorithm : algorithms) {
    if (algorithm == CUDNN_RNN_ALGO_STANDARD && (!timed || trials.empty())) break;
    try {
      trials.push_back(Try(call, problem, algorithm, timed));
    } catch (const LibraryError&) {
      // Not supported at this size.
    } catch (const OutOfMemory&) {
      trials.clear();
      break;
    }
  }
  std::ranges::stable_sort(trials, {}, &Trial::milliseconds);
  if (!std::ranges::count(trials, CUDNN_RNN_ALGO_STANDARD, &Trial::algorithm)) {
    trials.push_back({CUDNN_RNN_ALGO_STANDARD});
  }
  return trials;
}

std::vector<Trial> Candidates(Call& call, const Problem& problem, const Tuning& tuning) {
  if (!tuning.algorithm.empty()) {
    const auto found = std::ranges::find(kAlgorithmNames, tuning.algorithm);
    Require(found != kAlgorithmNames.end(), "unknown algorithm ", tuning.algorithm);
    return {{static_cast<cudnnRNNAlgo_t>(found - kAlgorithmNames.begin())}};
  }
  if (tuning.deterministic || PromisingAlgorithms(problem, tuning.timed).size() == 1) {
    return {{CUDNN_RNN_ALGO_STANDARD}};
  }
  Problem prefix = problem;
  prefix.steps = std::min(problem.steps, kTrialSteps);
  auto& rankings = call.device.Own<Rankings>();
  const std::pair key(prefix, tuning.timed);
  if (const auto found = rankings.find(key); found != rankings.end()) return found->second;
  // An untimed ranking comes out the same each time, so it need not be kept.
  if (rankings.size() >= kMaxRankings) return Rank(call, prefix, /*timed=*/false);
  return rankings[key] = Rank(call, prefix, tuning.timed);
}

}  // namespace

Plan ChoosePlan(Call& call, const Problem& problem, const Tuning& tuning) {
  const std::vector<Trial> trials = Candidates(call, problem, tuning);
  std::map<std::string, float> times;
  for (const Trial& trial : trials) {
    if (trial.milliseconds > 0) times.emplace(kAlgorithmNames[trial.algorithm], trial.milliseconds);
  }
  size_t least_workspace = std::numeric_limits<size_t>::max();
  for (const Trial& trial : trials) {
    Plan plan(call.device.Cudnn(), problem, trial.algorithm);
    const size_t workspace = plan.Bytes(kWorkspace);
    least_workspace = std::min(least_workspace, workspace);
    if (std::cmp_greater(workspace, tuning.workspace_limit)) continue;
    Report({problem.ToString(), call.device.ordinal(), "cudnn",
            std::string(kAlgorithmNames[trial.algorithm]), workspace, times});
    return plan;
  }
  throw std::invalid_argument(Concat("workspace_limit is ", tuning.workspace_limit,
                                     " bytes, and cuDNN needs at least ", least_workspace));
}

}  // namespace jax_cudnn::rnn
