// The links of the stages other than matmuls. Each of these is its own transpose.
#pragma once

#include "recurrence/place.cuh"
#include "recurrence/roles.cuh"

template <int s>
struct Reduction {
  static constexpr Stage kStage = Cell::StageAt(s);
  static constexpr int kSize = kStage.operands;

  static float Neutral() { return kStage.kind == Stage::kMax ? FromBits(0xff800000) : 0; }
  static float Combine(float a, float b) { return kStage.kind == Stage::kMax ? Max(a, b) : a + b; }

  // Reduces over a sequence's lanes, which all end with the same bits.
  static float OverSequence(float value) {
#pragma unroll
    for (int reach = kSequenceLanes / 2; reach > 0; reach /= 2)
      value = Combine(value, __shfl_xor_sync(~0u, value, reach));
    return value;
  }
};

// Gives every unit of a sequence the sums, or the maxima, of all their operands.
template <int s, template <int> class Totals>
class Reducer {
  using R = Reduction<s>;
  static_assert(role::Totals<Totals<s>, R::kSize>);
  static constexpr bool kIsIdle = kLayer.is_backward && R::kStage.kind == Stage::kMax;

 public:
  template <typename... More>
  Reducer(const Arguments& arguments, const Place& at, More&...)
      : at_(at), totals_(arguments, at) {}

  template <typename Function>
  void Publish(int group, int step, Function operand) {
    if constexpr (kIsIdle) return;
#pragma unroll
    for (int n = 0; n < R::kSize; ++n) {
      float part = operand(n, 0);
#pragma unroll
      for (int u = 1; u < kUnits; ++u) part = R::Combine(part, operand(n, u));
      values_[group][n] = R::OverSequence(at_.HasUnits() ? part : R::Neutral());
    }
    if constexpr (kBlocks > 1) totals_.Publish(group, step, values_[group]);
  }

  template <typename Function>
  void Collect(int group, int step, Function take) {
    if constexpr (kIsIdle) return;
    if constexpr (kBlocks > 1) totals_.Collect(group, step, values_[group]);
#pragma unroll
    for (int i = 0; i < R::kSize * kUnits; ++i)
      take(i / kUnits, i % kUnits, values_[group][i / kUnits]);
  }

 private:
  const Place& at_;
  Totals<s> totals_;
  float values_[kGroups][R::kSize];
};

// Gives each unit its own operands back.
template <int s>
class Keeper {
  static constexpr int kSize = Cell::StageAt(s).operands;

 public:
  template <typename... Given>
  explicit Keeper(Given&...) {}

  template <typename Function>
  void Publish(int group, int, Function operand) {
#pragma unroll
    for (int i = 0; i < kSize * kUnits; ++i) values_[group][i] = operand(i / kUnits, i % kUnits);
  }

  template <typename Function>
  void Collect(int group, int, Function take) const {
#pragma unroll
    for (int i = 0; i < kSize * kUnits; ++i) take(i / kUnits, i % kUnits, values_[group][i]);
  }

 private:
  float values_[kGroups][kSize * kUnits];
};

// Picks the link for each stage. The exchange supplies those of the matmuls.
template <template <int> class Link, template <int> class Totals>
struct StagesWith {
  template <int s, Stage::Kind kKind = Cell::StageAt(s).kind>
  struct Choose {
    using Type = Conditional<kKind == Stage::kKeep, Keeper<s>, Reducer<s, Totals>>;
    static_assert(role::Link<Type>);
  };
  template <int s>
  struct Choose<s, Stage::kProduct> {
    using Type = Link<Cell::StageAt(s).index>;
    static_assert(role::Link<Type>);
  };

  template <int s>
  using Chosen = Choose<s>::Type;
  using Links = Series<Chosen, Cell::kStages>;
};
