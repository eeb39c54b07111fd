// The parts of a deep cell's stage that a block's threads do together.
#pragma once

#include "generic/sequence.cuh"

inline void Exchange(int& a, int& b) {
  const int first = a;
  a = b, b = first;
}

// This thread's first item of a task that starts on the part `first`.
inline int FirstItem(int first) { return unsigned(Part() - first) % kParts; }

template <typename T>
T SwapAny(T value, int lane_bit) {
  float words[(sizeof(T) + 3) / 4] = {};
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (float& word : words) word = Swap(word, lane_bit);
  memcpy(&value, words, sizeof(T));
  return value;
}

constexpr int LanesFor(int items, int terms) {
  int lanes = 1;
  while (2 * lanes <= terms && 2 * lanes * kSequences <= 32 && 2 * lanes * items <= kParts)
    lanes *= 2;
  return lanes;
}

// Calls `store(i, total)` with each item's total of `term(i, k)`. Spare threads share the terms.
template <int kItems, int kTerms, int kFirst>
void Reduce(auto term, auto combine, auto store) {
  constexpr int kLanes = LanesFor(kItems, kTerms), kWarpParts = 32 / kSequences;
  const int part = FirstItem(kFirst / kWarpParts * kWarpParts), lane = part % kLanes;
  // All of a warp's threads must meet in the swaps.
  constexpr int kEnd = (kItems * kLanes + kWarpParts - 1) / kWarpParts * kWarpParts;
  for (int at = part; at < kEnd; at += kParts) {
    const int i = Min(at / kLanes, kItems - 1);
    auto total = term(i, lane);
#pragma unroll 8
    for (int k = kLanes; k < kTerms; k += kLanes) {
      if (kTerms % kLanes == 0 || k + lane < kTerms) total = combine(total, term(i, k + lane));
    }
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2)
      total = combine(total, SwapAny(total, bit * kSequences));
    if (lane == 0 && at < kItems * kLanes) store(i, total);
  }
}

using Floats = Vector<float, kSequences>;  // one for each sequence

// Multiplies each sequence's `[heads, depth]` by the matrix that they share. A thread takes a few
// columns and one split of the depth, and leaves its sums for their reader to add.
template <int kHeads, int kDepth, int kColumns, int kSplits, int kCachedDepth>
void Multiply(const float* matrix, int vector_offset, int sums_offset) {
  constexpr int kWidth = kColumns % 4 == 0 ? 4 : kColumns % 2 == 0 ? 2 : 1;
  constexpr int kOfHead = kColumns / kWidth, kGroups = kHeads * kOfHead;
  for (int item = threadIdx.x; item < kGroups * kSplits; item += kForm.threads) {
    const int group = item % kGroups, split = item / kGroups;
    const int first_row = (kHeads == 1 ? 0 : group / kOfHead * kDepth) + split;
    const float* weights = matrix + first_row * kColumns + group % kOfHead * kWidth;
    const auto* vector = SharedArray<Floats>(vector_offset) + first_row;
    Floats sums[kWidth] = {};
    const auto add_row = [&]<bool kIsCached>(int k) {
      float row[kWidth];
      LoadWeights<kIsCached>(weights + k * kColumns, row);
      const Floats factors = vector[k];
#pragma unroll
      for (int n = 0; n < kWidth * kSequences; ++n)
        sums[n / kSequences].values[n % kSequences] +=
            row[n / kSequences] * factors.values[n % kSequences];
    };
    constexpr int kWhole = kDepth / kSplits * kSplits, kCached = kCachedDepth / kSplits * kSplits;
#pragma unroll 16
    for (int k = kCached; k < kWhole; k += kSplits) add_row.template operator()<false>(k);
#pragma unroll 8
    for (int k = 0; k < kCached; k += kSplits) add_row.template operator()<true>(k);
    if (kWhole + split < kDepth) add_row.template operator()<kCachedDepth == kDepth>(kWhole);
#pragma unroll
    for (int n = 0; n < kWidth; ++n) SharedArray<Floats>(sums_offset)[item * kWidth + n] = sums[n];
  }
}
