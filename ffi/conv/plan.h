#pragma once

#include <limits>
#include <list>
#include <vector>

#include "common/tuning.h"
#include "conv/engines.h"

namespace jax_cudnn::conv {

// The ways to run a problem, best first.
class Plan {
 public:
  // Timing runs on the call's own buffers: a convolution only overwrites its result.
  Plan(Call& call, const Problem& problem, const Tuning& tuning, const Addresses& at);

  void Run(Call& call, const Addresses& at);

 private:
  struct Candidate {
    Engines* engines;
    int64_t index;
    bool separate_epilogue;
    std::string name;
    std::optional<size_t> workspace = std::nullopt;  // known once it is built
    std::optional<bool> is_wrong = std::nullopt;     // known once it has been chosen
    float milliseconds = std::numeric_limits<float>::infinity();
  };

  void AddCandidates(Call& call, const Problem& problem, const Addresses& at);
  void TimeCandidates(Call& call, std::span<Candidate> candidates, const Addresses& at);
  bool Build(Candidate& candidate) const;
  // Throws LibraryError for an engine that gives wrong numbers. Only the first call costs anything.
  void Audit(Call& call, Candidate& candidate, const Addresses& at, void* workspace) const;
  void Launch(Call& call, const Candidate& candidate, const Addresses& at, void* workspace) const;
  void ReportChoice(Call& call) const;

  Problem problem_;
  Tuning tuning_;
  std::list<Engines> engines_;
  std::vector<Candidate> candidates_;
  bool has_reported_ = false;
};

}  // namespace jax_cudnn::conv
