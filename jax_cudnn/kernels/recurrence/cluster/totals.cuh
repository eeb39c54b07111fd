// A cluster's reductions. Each block sends its part to every block.
#pragma once

#include "recurrence/cluster/channel.cuh"
#include "recurrence/stages.cuh"

namespace cluster {

template <int s>
class Totals {
  using R = Reduction<s>;

 public:
  Totals(const Arguments&, const Place& at)
      : at_(at), port_(TotalsChannel(R::kStage.index), at.sequence * sizeof(TotalTile::parts[0])) {}

  void Publish(int group, int step, const float (&parts)[R::kSize]) const {
    const bool has_peer = at_.lane < kBlocks;
#pragma unroll
    for (int n = 0; n < R::kSize; ++n) {
      const Pack<float, 1> part = {__float_as_uint(parts[n])};
      if (has_peer) port_.Send(group, part, n, at_.lane, BlockInTeam() * sizeof(float));
    }
    port_.Finish(group, has_peer * sizeof(parts));
  }

  void Collect(int group, int step, float (&totals)[R::kSize]) {
    port_.Wait(group, step);
#pragma unroll
    for (int n = 0; n < R::kSize; ++n) {
#pragma unroll
      for (int first = 0; first < kBlocks; first += 4) {
        const auto parts = port_.template Read<float, 4>(group, n, first * sizeof(float));
        float total = parts[0];
#pragma unroll
        for (int i = 1; i < IntMin(4, kBlocks - first); ++i) total = R::Combine(total, parts[i]);
        totals[n] = first ? R::Combine(totals[n], total) : total;
      }
    }
    SwitchBuffersAfter(group, step, port_);
  }

 private:
  const Place& at_;
  TotalChannel::Port port_;
};

}  // namespace cluster
