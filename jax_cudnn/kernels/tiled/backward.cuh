// Takes the gradients back through a chunk of time. From a segment's kept state it first finds the
// state at the start of each run. It then finds each run's states in registers, and goes back.
#pragma once

#include "tiled/block.cuh"

// One visit to a run, in the order in which the kernel makes them.
struct Visit {
  explicit Visit(int runs)
      : run((runs - 1) / kForm.segment_runs * kForm.segment_runs), goes_back(run == runs - 1) {}

  int Place() const { return run % kForm.segment_runs; }

  void Next(int runs) {
    if (!goes_back) {
      ++run;
      goes_back = run == runs - 1 || Place() == kForm.segment_runs - 1;
    } else if (run > 0 && Place() == 0) {
      run -= kForm.segment_runs;
      goes_back = kForm.segment_runs == 1;
    } else {
      --run;
    }
  }

  int run;  // It is negative after the last visit.
  bool goes_back;
};

struct Given {
  template <typename Function>
  void Each(Function function) {
    inputs.Each(function), doutputs.Each(function);
  }

  Step::Inputs inputs;
  Step::OutputGradients doutputs;
};

struct Unit {
  // Only the last run can be short, and it is never stepped past.
  void Advance(const Block& block, int stage, Step::States& states) const {
    block.EachStep<Step::Inputs, true, false>(stage, kRun, [&](int, const auto& inputs) {
      states = Step::Advance(constants, states, inputs);
    });
  }

  template <bool kIsWhole>
  void GoBack(const Block& block, int stage, int count, const Step::States& first) {
    // NVRTC merges arrays of one type, and a short run's lies in local memory.
    Step::States states[kRun + kIsWhole];
    states[0] = first;
    block.EachStep<Step::Inputs, kIsWhole, false>(stage, count, [&](int i, const auto& inputs) {
      states[i + 1] = Step::Advance(constants, states[i], inputs);
    });
    if constexpr (kForm.ahead < kRun) ForgetReads();
    block.EachStep<Given, kIsWhole, true>(stage, count, [&](int i, const Given& given) {
      Step::InputGradients dinputs;
      dstates = Step::Backward(constants, states[i], states[i + 1], given.inputs, dstates,
                               given.doutputs, dconstants, dinputs);
      block.Write(i, dinputs);
    });
  }

  Step::Constants constants;
  Step::StateGradients dstates;
  Step::ConstantGradients dconstants = {};
};

extern "C" __global__ void __launch_bounds__(kForm.AllThreads())
    JC_KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  const Block block(arguments);
  Visit visit(block.runs), fetched = visit;
  const auto fetch = [&](int stage) {
    if (fetched.run >= 0) {
      block.Fetch<Step::Inputs>(fetched.run, stage);
      if (fetched.goes_back) block.Fetch<Step::OutputGradients>(fetched.run, stage);
      fetched.Next(block.runs);
    }
    EndGroupOfCopies();
  };
#pragma unroll 1
  for (int stage = 0; stage < kForm.stages - 1; ++stage) fetch(stage);
  Unit unit;
  block.Load<0>(block.chunk, unit.constants);
  block.Load<Step::kFinal>(block.chunk, unit.dstates);
  Step::States kept, starts[kForm.segment_runs];
  block.Load<Step::kKept>(block.SegmentOf(visit.run), kept);

  bool is_new_segment = true;
  for (int stage = 0; visit.run >= 0; visit.Next(block.runs), stage = StageAfter(stage)) {
    block.AwaitStage();
    fetch(StageBefore(stage));
    if (is_new_segment) {  // The next one's state is loaded a whole segment early.
      starts[0] = kept;
      const int segment = block.SegmentOf(visit.run);
      if (visit.run > 0) block.Load<Step::kKept>(segment - 1, kept);
      // With no row, a segment takes less time than a load from memory.
      if (kForm.row_size == 1 && segment >= 4) block.Prefetch<Step::kKept>(segment - 4, kept);
    }
    Step::States states = starts[visit.Place()];
    if (kForm.segment_runs > 1 && !visit.goes_back) {
      if (block.Steps()) unit.Advance(block, stage, states);
      starts[(visit.run + 1) % kForm.segment_runs] = states;
    } else {
      if (const int count = block.StepsOf(visit.run); block.Steps() && count == kRun) {
        unit.GoBack<true>(block, stage, count, states);
      } else if (block.Steps()) {
        unit.GoBack<false>(block, stage, count, states);
      }
      block.Flush<Step::InputGradients>(visit.run);
    }
    is_new_segment = visit.goes_back && visit.Place() == 0;
  }
  block.Store<Step::kConstantGradients>(block.chunk, unit.dconstants);
  block.Store<Step::kInitial>(block.chunk, unit.dstates);
}
