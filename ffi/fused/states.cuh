// The states that a cell thread carries through a pass, or backward their gradients.
#pragma once

#include "fused/cells.cuh"
#include "fused/tiling.cuh"

namespace jax_cudnn::fused {

template <typename Cell, typename Tiling>
class States {
  static constexpr int kUnits = Tiling::kThreadUnits, kGroups = Tiling::kGroups;
  static constexpr bool kHasC = Cell::kNeeds == Needs::kC;

 public:
  __device__ States(const Arguments& arguments, const Place<Tiling>& at) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at.IsReal(group)) continue;
      const float* h = at.InStates(arguments.h_in, arguments.hidden, group);
      const float* c = at.InStates(arguments.c_in, arguments.hidden, group);
#pragma unroll
      for (int u = 0; u < kUnits; ++u) states_[group][u] = {h[u], kHasC ? c[u] : 0};
    }
  }

  __device__ State* operator[](int group) { return states_[group]; }

  __device__ void WriteOut(const Arguments& arguments, const Place<Tiling>& at) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at.IsReal(group)) continue;
      Store<kUnits>(at.InStates(arguments.h_out, arguments.hidden, group),
                    [&](int u) { return states_[group][u].h; });
      if constexpr (kHasC) {
        Store<kUnits>(at.InStates(arguments.c_out, arguments.hidden, group),
                      [&](int u) { return states_[group][u].c; });
      }
    }
  }

 private:
  State states_[kGroups][kUnits] = {};
};

}  // namespace jax_cudnn::fused
