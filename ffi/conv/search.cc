// The part of a plan that times its candidates, within a bound.
#include <algorithm>
#include <chrono>

#include "conv/plan.h"

namespace jax_cudnn::conv {
namespace {

// Some engines compile for a second and some run for as long, so the search has two bounds.
constexpr int kMaxTimed = 32;
constexpr std::chrono::milliseconds kSearchTime{700};

// A launch can't be cut short, and the worst engines take a thousand times as long as the best. So
// past these sizes they are first weeded out on a part of the problem.
constexpr double kMaxProducts = 0x1p37, kMaxPositions = 0x1p21;
constexpr float kHopeless = 4;  // times the best

bool IsLarge(const Problem& problem) {
  const double positions = Elements(problem.y) / problem.y[1];
  return positions > kMaxPositions || positions * Elements(problem.w) > kMaxProducts;
}

Problem PartOf(Problem problem) {
  while (IsLarge(problem) && problem.x[0] > 1) problem.y[0] = problem.x[0] /= 2;
  while (IsLarge(problem)) {
    const size_t axis =
        std::max_element(problem.y.begin() + 2, problem.y.end()) - problem.y.begin();
    const int64_t outputs = problem.y[axis] / 2, inputs = outputs * problem.stride[axis - 2];
    if (outputs == 0 || inputs >= problem.x[axis]) break;
    problem.y[axis] -= outputs;
    problem.x[axis] -= inputs;
  }
  return problem;
}

}  // namespace

std::string Plan::Candidate::Engine() const {
  return name.substr(0, name.find('_', name.find(':')));
}

std::string Plan::Candidate::Family() const {
  return Concat(Engine(), separate_epilogue ? "+" : "");
}

void Plan::Search(CudnnCall& call) {
  try {
    const Families families = ScreenFamilies(call);
    const Trial trial(call, problem_);
    for (const Engines& engines : engines_) TimeCandidates(call, engines, trial, families);
  } catch (const OutOfMemory&) {
    TryAgainLater(call);
  }
  candidates_.sort([](const auto& a, const auto& b) { return a.milliseconds < b.milliseconds; });
}

// An empty optional means that no engine is ruled out.
Plan::Families Plan::ScreenFamilies(CudnnCall& call) const {
  const Problem part = PartOf(problem_);
  if (part == problem_) return std::nullopt;
  std::set<std::string> families;
  try {
    Plan screen(call, part, tuning_);
    screen.Search(call);
    for (const Candidate& candidate : screen.candidates_) {
      if (candidate.milliseconds < kHopeless * screen.candidates_.front().milliseconds) {
        families.insert(candidate.Family());
      }
    }
  } catch (const LibraryError&) {
    // cuDNN can't express the part.
  }
  return families.empty() ? Families() : families;
}

void Plan::TimeCandidates(CudnnCall& call, const Engines& engines, const Trial& trial,
                          const Families& families) {
  using Clock = std::chrono::steady_clock;
  // An engine that wants far more room than the tensors take is kept as a last resort.
  const size_t ample = (size_t{256} << 20) + 4 * xla::ffi::ByteWidth(problem_.dtype) *
                                                 (Elements(problem_.x) + Elements(problem_.y));
  float best = std::numeric_limits<float>::infinity();
  auto deadline = Clock::time_point::max();
  int timed = 0;
  Scratch workspace;
  size_t workspace_bytes = 0;
  for (Candidate& candidate : candidates_) {
    if (timed == kMaxTimed || Clock::now() > deadline) break;
    if (candidate.engines != &engines || (families && !families->contains(candidate.Family())) ||
        !Build(candidate) || *candidate.workspace > ample) {
      continue;
    }
    try {
      if (*candidate.workspace > workspace_bytes) {
        workspace = nullptr, workspace_bytes = 0;
        workspace = call.memory.AllocateForTrial(*candidate.workspace);
        workspace_bytes = *candidate.workspace;
      }
      const auto launch = [&] { Launch(call, candidate, trial.addresses(), workspace.get()); };
      launch();
      candidate.milliseconds = Time(call.device.stream(), launch, best);
    } catch (const std::runtime_error&) {
      Fail(call, candidate);
      continue;
    }
    best = std::min(best, candidate.milliseconds);
    // The first run also loads cuDNN's libraries.
    if (timed++ == 0) deadline = Clock::now() + kSearchTime;
  }
}

}  // namespace jax_cudnn::conv
