#include "conv/plan.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "conv/audit.h"
#include "conv/epilogue.h"

namespace jax_cudnn::conv {
namespace {

// Some engines compile for a second and some run for as long, so the search has two bounds.
constexpr int kMostTimed = 32;
constexpr std::chrono::milliseconds kSearchTime{700};

}  // namespace

Plan::Plan(Call& call, const Problem& problem, const Tuning& tuning, const Addresses& at)
    : problem_(problem), tuning_(tuning) {
  // A name belongs to one of the three passes. The other two choose as usual.
  if (!tuning.algorithm.starts_with(Concat(problem.PassName(), ":"))) tuning_.algorithm.clear();
  if (problem.HasEpilogue()) {
    try {
      AddCandidates(call, problem, at);
    } catch (const LibraryError&) {
      // cuDNN can't fuse this one.
    }
  }
  Problem bare = problem;
  bare.bias = bare.residual = bare.relu = false;
  AddCandidates(call, bare, at);
  Require(tuning_.algorithm.empty() || !candidates_.empty(), "cuDNN offers no algorithm named ",
          tuning_.algorithm);
  std::ranges::stable_sort(candidates_, {}, &Candidate::milliseconds);
}

void Plan::Run(Call& call, const Addresses& at) {
  std::exception_ptr failure;
  size_t room = std::numeric_limits<size_t>::max();
  for (auto candidate = candidates_.begin(); candidate != candidates_.end(); ++candidate) {
    if (!Build(*candidate) || *candidate->workspace > room) continue;
    try {
      const Scratch workspace = call.Allocate(*candidate->workspace);
      Audit(call, *candidate, at, workspace.get());
      Launch(call, *candidate, at, workspace.get());
    } catch (const OutOfMemory&) {
      if (tuning_.deterministic) throw;  // another engine would give other bits
      failure = std::current_exception();
      room = *candidate->workspace / 2;  // XLA takes seconds to refuse
      continue;
    } catch (const LibraryError&) {
      failure = std::current_exception();
      continue;
    }
    if (candidate != candidates_.begin() || !has_reported_) {
      std::rotate(candidates_.begin(), candidate, candidate + 1);
      ReportChoice(call);
      has_reported_ = true;
    }
    return;
  }
  if (failure) std::rethrow_exception(failure);
  throw LibraryError("cuDNN has no engine for this precision, determinism and workspace_limit");
}

void Plan::AddCandidates(Call& call, const Problem& problem, const Addresses& at) {
  Engines& engines = engines_.emplace_back(call.device.Cudnn(), problem, tuning_.deterministic);
  const bool separate_epilogue = problem_.HasEpilogue() && !problem.HasEpilogue();
  const size_t first = candidates_.size();
  for (int64_t index = 0; index < engines.size(); ++index) {
    const auto name =
        Concat(problem.PassName(), ":", engines.Name(index), problem.HasEpilogue() ? "_fused" : "");
    const bool is_allowed = tuning_.algorithm.empty() || tuning_.algorithm == name;
    if (is_allowed && !std::ranges::count(candidates_, name, &Candidate::name)) {
      candidates_.push_back({&engines, index, separate_epilogue, name});
    }
  }
  if (tuning_.timed && tuning_.algorithm.empty()) {
    TimeCandidates(call, std::span(candidates_).subspan(first), at);
  }
}

void Plan::TimeCandidates(Call& call, std::span<Candidate> candidates, const Addresses& at) {
  using Clock = std::chrono::steady_clock;
  // An engine that wants far more room than the tensors take is kept as a last resort.
  const size_t ample = (size_t{256} << 20) + 4 * xla::ffi::ByteWidth(problem_.dtype) *
                                                 (Elements(problem_.x) + Elements(problem_.y));
  float best = std::numeric_limits<float>::infinity();
  auto deadline = Clock::time_point::max();
  int timed = 0;
  for (Candidate& candidate : candidates) {
    if (timed == kMostTimed || Clock::now() > deadline) break;
    if (!Build(candidate) || *candidate.workspace > ample) continue;
    try {
      const Scratch workspace = call.Allocate(*candidate.workspace);
      const auto launch = [&] { Launch(call, candidate, at, workspace.get()); };
      launch();
      candidate.milliseconds = Time(call.device.stream(), launch, best);
    } catch (const OutOfMemory&) {
      break;
    } catch (const LibraryError&) {
      continue;
    }
    best = std::min(best, candidate.milliseconds);
    // The first run also loads cuDNN's libraries and waits for earlier work.
    if (timed++ == 0) deadline = Clock::now() + kSearchTime;
  }
}

bool Plan::Build(Candidate& candidate) const {
  if (!candidate.workspace) candidate.workspace = candidate.engines->Build(candidate.index);
  return candidate.workspace && std::cmp_less_equal(*candidate.workspace, tuning_.workspace_limit);
}

void Plan::Audit(Call& call, Candidate& candidate, const Addresses& at, void* workspace) const {
  if (!candidate.is_wrong.has_value()) {
    candidate.is_wrong = IsProvenWrong(
        call, problem_, at, [&](const Addresses& own) { Launch(call, candidate, own, workspace); });
  }
  if (*candidate.is_wrong) {
    throw LibraryError(Concat("cuDNN's engine ", candidate.name, " gives wrong numbers"));
  }
}

void Plan::Launch(Call& call, const Candidate& candidate, const Addresses& at,
                  void* workspace) const {
  candidate.engines->Run(call.device.Cudnn(), candidate.index, at, workspace);
  if (!candidate.separate_epilogue) return;
  conv::Run({at.y, at.bias, at.residual, problem_.relu, Elements(problem_.y), problem_.y[1]},
            ToCudnn(problem_.dtype), call.device.stream());
}

void Plan::ReportChoice(Call& call) const {
  std::map<std::string, float> times;
  for (const Candidate& candidate : candidates_) {
    if (std::isfinite(candidate.milliseconds)) times[candidate.name] = candidate.milliseconds;
    if (candidate.is_wrong.value_or(false)) times[candidate.name] = INFINITY;
  }
  const Candidate& chosen = candidates_.front();
  Report(
      {problem_.ToString(), call.device.ordinal(), "cudnn", chosen.name, *chosen.workspace, times});
}

}  // namespace jax_cudnn::conv
