// The cell warps' forward pass. Each step, they hand each stage its operands and add its results
// to their sums, and then step their units.
#pragma once

#include "recurrence/forward_rows.cuh"
#include "recurrence/relay.cuh"

namespace forward {

template <typename Links>
class Cells {
 public:
  Cells(const Arguments& arguments, const Place& at, Links& links, Relay& relay)
      : arguments_(arguments), at_(at), links_(links), relay_(relay) {}

  void Run() {
    Rows::Inputs inputs[kGroups] = {};
    relay_.AwaitInputs(0);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.InBounds(group)) rows_.Load(group, inputs[group]);
      PublishFirst(group, 0, inputs[group]);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      relay_.AwaitInputs(step + 1);
      rows_.AdvanceLoads();
      Record records[kGroups];
      ForEach<0, Cell::kStages>([&]<int s> {
        role::MultiplyIfAlone(links_.template Get<s>(), step);
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // The matmul warps wait only for the code between `Collect` and a `Publish`.
          Record& record = records[group];
          if constexpr (s == 0) record = Prepare(group, step, inputs[group]);
          Collect<s>(group, step, record);
          if constexpr (s + 1 < Cell::kStages) {
            Publish<s + 1>(group, step, record);
          } else {
            Finish(group, step, record, inputs[group]);
          }
        }
      });
      rows_.AdvanceStores();
      relay_.Announce(step + 1);
    }
    states_.WriteOut(arguments_, at_);
  }

 private:
  struct Record {
    Cell::Point points[kUnits];
    Flags::Step flags;
  };

  // Starts this step from its inputs, and starts to load those of the next.
  Record Prepare(int group, int step, Rows::Inputs& inputs) const {
    Record record = {.flags = rows_.FlagsOf(inputs)};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::Point& point = record.points[u] = rows_.PointOf(group, u, inputs, states_);
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        point.old[n] = record.flags.IfReset(Cell::AfterReset(n), point.old[n]);
#pragma unroll
      for (int n = 0; n < Cell::kInputGates; ++n) point.sums[n] = ComputeNow(point.sums[n]);
    }
    if (at_.InBounds(group) && step + 1 < arguments_.steps) rows_.Load(group, inputs);
    if (at_.InBounds(group) && step + 1 + kPrefetchSteps < arguments_.steps) rows_.Prefetch(group);
    return record;
  }

  // The first stage's operands are sent at the end of the previous step, so they don't yet reflect
  // a skip or a reset.
  void PublishFirst(int group, int step, const Rows::Inputs& inputs) {
    Record record = {.flags = {.is_skipped = !at_.HasUnits()}};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) record.points[u] = rows_.PointOf(group, u, inputs, states_);
    Publish<0>(group, step, record);
  }

  template <int s>
  void Publish(int group, int step, const Record& record) {
    Cell::Stepped stepped[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) stepped[u] = Cell::Step(record.points[u]);
    links_.template Get<s>().Publish(group, step, [&](int n, int u) {
      const float operand = stepped[u].operands[Cell::StageAt(s).first_operand + n];
      return s > 0 || kHasIdleUnits ? record.flags.IfSkipped(0, operand) : operand;
    });
  }

  template <int s>
  void Collect(int group, int step, Record& record) {
    links_.template Get<s>().Collect(group, step, [&](int n, int u, float result) {
      if (const int gate = n - Cell::StageAt(s).results; gate >= 0) {  // from a feed
        record.points[u].sums[gate] += result;
        return;
      }
      float& sum = record.points[u].sums[Cell::SumOf(s, n)];
      const float added = Cell::StageAt(s).IsReduction() ? result : sum + result;
      sum = s == 0 ? record.flags.IfReset(sum, added) : added;
    });
  }

  void Finish(int group, int step, const Record& record, const Rows::Inputs& next) {
    Cell::Stepped stepped[kUnits];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      stepped[u] = Cell::Step(record.points[u]);
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        states_[group][u][n] = record.flags.IfSkipped(record.points[u].old[n], stepped[u].state[n]);
    }
    if (step + 1 < arguments_.steps) PublishFirst(group, step + 1, next);
    if (!at_.InBounds(group) || !relay_.MaySave(step)) return;
    if (kLayer.has_skips && record.flags.is_skipped) return rows_.SaveZeros(group);
    rows_.Save(group, record.points, stepped);
  }

  const Arguments& arguments_;
  const Place& at_;
  Links& links_;
  Relay& relay_;
  States states_{arguments_, at_};
  Rows rows_{arguments_, at_};
};

}  // namespace forward
