// Steps each unit through a chunk of time. In training it keeps the first state of each segment.
#pragma once

#include "tiled/block.cuh"

template <bool kIsWhole>
void StepRun(const Block& block, int stage, int count, const Step::Constants& constants,
             Step::States& states) {
  block.EachStep<Step::Inputs, kIsWhole, false>(stage, count, [&](int i, const auto& inputs) {
    Step::Outputs outputs;
    states = Step::Forward(constants, states, inputs, outputs);
    block.Write(i, outputs);
  });
}

extern "C" __global__ void __launch_bounds__(kForm.AllThreads())
    JC_KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  const Block block(arguments);
  const auto fetch = [&](int run, int stage) {
    if (run < block.runs) block.Fetch<Step::Inputs>(run, stage);
    EndGroupOfCopies();
  };
#pragma unroll 1
  for (int run = 0; run < kForm.stages - 1; ++run) fetch(run, run);
  Step::Constants constants;
  Step::States states;
  block.Load<0>(block.chunk, constants);
  block.Load<Step::kInitial>(block.chunk, states);

  for (int run = 0, stage = 0; run < block.runs; ++run, stage = StageAfter(stage)) {
    block.AwaitStage();
    fetch(run + kForm.stages - 1, StageBefore(stage));
    if constexpr (Step::kKept >= 0) {
      if (run % kForm.segment_runs == 0) block.Store<Step::kKept>(block.SegmentOf(run), states);
    }
    if (const int count = block.StepsOf(run); block.Steps() && count == kRun) {
      StepRun<true>(block, stage, count, constants, states);
    } else if (block.Steps()) {
      StepRun<false>(block, stage, count, constants, states);
    }
    block.Flush<Step::Outputs>(run);
  }
  block.Store<Step::kFinal>(block.chunk, states);
}
