// The roles from which a recurrence kernel is put together.
//
// A pass (namespace `forward` or `backward`) supplies `Rows` and `Cells`. An exchange (namespace
// `cluster` or `grid`) supplies a `Link` and a `Multiplier` for each matmul, and `Totals` for each
// reduction. Neither side knows more of the other than these concepts say.
#pragma once

#include "common/types.cuh"

namespace role {

template <typename A, typename B>
concept Same = kIsSame<A, B>;

// A cell thread's loads and stores. The two have their own cursors, because loads run ahead.
template <typename T>
concept Rows = requires(T rows, typename T::Inputs inputs, int group, int steps) {
  rows.Load(group, inputs);
  rows.Prefetch(group);
  rows.FlagsOf(inputs);
  rows.SaveZeros(group);
  rows.AdvanceLoads(steps);
  rows.AdvanceStores(steps);
};

// A cell thread's whole pass. It is built from the arguments, and its place, links and relay.
template <typename T, typename... Given>
concept Cells = requires(Given&... given) { T(given...).Run(); };

// A cell thread's end of a stage. `Publish` sends `operand(plane, unit)` for the thread's units.
// `Collect` waits for the stage, and calls `take(plane, unit, result)`. Each is called once for
// each group of each step. A link with a feed first gives that, as planes after its own.
template <typename T>
concept Link = requires(T link, int group, int step, float (*operand)(int, int),
                        void (*take)(int, int, float)) {
  link.Publish(group, step, operand);
  link.Collect(group, step, take);
};

// A link with no matmul warps multiplies all groups itself, before the first is collected.
template <typename T>
void MultiplyIfAlone(T& link, int step) {
  if constexpr (requires { link.Multiply(step); }) link.Multiply(step);
}

// A matmul warp's end of a matmul, which holds the weights. `Multiply<kStreams>` answers one
// `Publish`, and `IsStreamed` says which of its two forms the weights need. A warp that `IsIdle`
// has no part in this matmul.
template <typename T>
concept Multiplier = requires(T multiplier, int group, int step) {
  { T::IsIdle() } -> Same<bool>;
  { multiplier.IsStreamed() } -> Same<bool>;
  multiplier.template Multiply<false>(group, step);
  multiplier.template Multiply<true>(group, step);
};

// Reduces `kSize` values over the blocks of a team. `Publish` sends this block's partial results,
// and `Collect` waits for those of all blocks and combines them.
template <typename T, int kSize>
concept Totals = requires(T totals, int group, int step, float (&values)[kSize]) {
  totals.Publish(group, step, values);
  totals.Collect(group, step, values);
};

}  // namespace role
