#pragma once

#include <cstdint>

namespace jax_cudnn {

// Spaces out attempts at something costly that has failed: 1, 2, 4 and more runs apart.
class Backoff {
 public:
  bool IsDue(uint64_t run) const { return run >= next_run_; }

  void Postpone(uint64_t run) {
    if (!IsDue(run)) return;
    next_run_ = run + interval_;
    interval_ *= 2;
  }

 private:
  uint64_t next_run_ = 0, interval_ = 1;
};

}  // namespace jax_cudnn
