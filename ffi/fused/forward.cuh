// The forward pass. Each step, a block multiplies its units' weights by the whole of h, steps its
// units, and sends their new h to every block.
#pragma once

#include "fused/cells.cuh"
#include "fused/exchange.cuh"
#include "fused/product.cuh"
#include "fused/tiling.cuh"

namespace jax_cudnn::fused {

template <typename T, typename Cell, typename Tiling>
class ForwardPass {
  static constexpr int kUnits = Tiling::kThreadUnits, kGroups = Tiling::kGroups;
  static constexpr int kGates = Cell::kGates, kChunks = Tiling::kHidden / 32;
  static constexpr bool kHasC = Cell::kNeeds == Needs::kC;

 public:
  struct Shared {
    Chunk h[2][kGroups][kChunks];
    Chunk outbox[2][kGroups][kUnits];
    uint64_t barriers[2];
  };

  __device__ ForwardPass(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared), at_(arguments, false), exchange_(shared.barriers) {}

  __device__ void Run() {
    LoadWeights();
    LoadState();
    Inputs next = LoadInputs(0);
    Publish(0);
    exchange_.Wait(0);
    for (int step = 0; step < arguments_.steps; ++step) {
      const Inputs inputs = next;
      next = LoadInputs(step + 1 < arguments_.steps ? at_.stride : 0);
      if (step + at_.kPrefetchSteps < arguments_.steps) Prefetch();
      Record records[kGroups];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) records[group] = Step(step, group, inputs);
      Publish(step + 1);
      // These stores fill the time that the exchange takes.
#pragma unroll
      for (int group = 0; group < kGroups; ++group) Save(group, records[group]);
      at_.Advance();
      exchange_.Wait(step + 1);
    }
    StoreState();
  }

 private:
  struct Inputs {
    Pack<T, kUnits * kGates> from_input[kGroups];
    Pack<uint8_t, 1> flags[kGroups];
  };

  struct Record {
    float activations[kUnits][kGates];
    State previous[kUnits];
    bool is_skipped;
  };

  // A tile's rows are 4 gates of 4 units. A lane holds gates 0 and 2, or 1 and 3, of its own unit.
  __device__ void LoadWeights() {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      const int64_t first_gate = (at_.Offset(at_.network) + u) * kGates;
      const auto load = [&](int gate, int chunk) {
        const auto* weights = static_cast<const uint4*>(arguments_.weights);
        return gate < kGates ? weights[((first_gate + gate) * kChunks + chunk) * 4 + at_.lane % 4]
                             : uint4{};
      };
#pragma unroll
      for (int k = 0; k < kChunks; ++k)
        weights_[u][k] = {load(at_.is_odd, k), load(at_.is_odd + 2, k)};
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) bias_[u][gate] = arguments_.bias[first_gate + gate];
    }
  }

  __device__ void LoadState() {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int64_t offset = at_.Offset(at_.state_rows[group]);
      LoadStates<kHasC>(arguments_, offset, state_[group]);
      if constexpr (kIsScaled<T>) {
        // No h ever exceeds both 1 and the initial h. Four lanes share each sequence.
        const auto* h = reinterpret_cast<const float4*>(arguments_.h_in + offset - at_.unit);
        float bound = 1;
#pragma unroll 8
        for (int i = at_.lane / 4 % 4; i < Tiling::kHidden / 4; i += 4) {
          bound = fmaxf(bound, MaxMagnitude(h[i]));
        }
        // An infinite h spoils only its own episode, so it must not set the scale.
        scales_[group] = Scale::For(MaxOverSequence(isinf(bound) ? 1 : bound));
        scales_[group].inverse *= arguments_.weight_scale[at_.network];
      }
    }
  }

  __device__ const T* FromInput(int64_t row) const {
    return static_cast<const T*>(arguments_.from_input) + at_.Offset(row) * kGates;
  }

  __device__ Inputs LoadInputs(int64_t rows_ahead) const {
    Inputs inputs;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int64_t row = at_.rows[group] + rows_ahead;
      inputs.from_input[group] = Pack<T, kUnits * kGates>::Load(FromInput(row));
      inputs.flags[group] = Pack<uint8_t, 1>::Load(arguments_.flags + row);
    }
    return inputs;
  }

  __device__ void Prefetch() const {
#pragma unroll
    for (int64_t row : at_.rows) PrefetchToL2(FromInput(row + at_.kPrefetchSteps * at_.stride));
  }

  __device__ Record Step(int step, int group, const Inputs& inputs) {
    float sums[kUnits][4];
    Multiply<Operand<T>>(weights_, shared_.h[step & 1][group], sums);
    const uint32_t flags = inputs.flags[group].words[0];
    Record record;
    record.is_skipped = flags & kSkip;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State& state = state_[group][u];
      state = Select(flags & kReset, State{0, Clip(0, arguments_.cell)}, state);
      float (&gates)[kGates] = record.activations[u];
#pragma unroll
      for (int pair = 0; pair < kGates; pair += 2) {
        const float kept = at_.is_odd ? sums[u][pair + 1] : sums[u][pair];
        const float traded =
            __shfl_xor_sync(~0u, at_.is_odd ? sums[u][pair] : sums[u][pair + 1], 16);
        gates[pair] = at_.is_odd ? traded : kept;
        if constexpr (kGates > 1) gates[pair + 1] = at_.is_odd ? kept : traded;
      }
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate) {
        const float from_input = inputs.from_input[group][u * kGates + gate] + bias_[u][gate];
        const float sum = from_input + gates[gate] * scales_[group].inverse;
        gates[gate] = Select(flags & kReset, from_input, sum);
      }
      State stepped = record.previous[u] = state;
      Cell::Forward(gates, stepped, arguments_.cell);
      state = Select(record.is_skipped, state, stepped);
    }
    return record;
  }

  // Sends h to all blocks. A lone block writes it straight to where it is read.
  __device__ void Publish(int round) {
    auto& h = shared_.h[round & 1];
    auto& outbox = shared_.outbox[round & 1];
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Chunk* chunks = Tiling::kBlocks == 1 ? h[group] : outbox[group];
      Store<kUnits>(Chunk::At<Operand<T>>(chunks, at_.sequence, at_.block_unit),
                    [&](int u) { return state_[group][u].h * scales_[group].factor; });
    }
    if constexpr (Tiling::kBlocks > 1) {
      __syncthreads();
      constexpr int kJobs = kGroups * kUnits * Tiling::kBlocks;
#pragma unroll
      for (int first = 0; first < kJobs; first += kWarps) {
        const unsigned job = first + at_.warp, chunk = job / Tiling::kBlocks;
        if (kJobs % kWarps && job >= kJobs) break;
        const unsigned group = chunk / kUnits, k = chunk % kUnits;
        // Each block starts with another peer, which spreads the traffic.
        exchange_.Send(round, (job + at_.block) % Tiling::kBlocks,
                       &h[group][at_.block * kUnits + k].lanes[at_.lane],
                       outbox[group][k].lanes[at_.lane]);
      }
      exchange_.Expect(round);
    }
  }

  __device__ void Save(int group, const Record& record) const {
    if (!at_.is_real[group]) return;
    const int64_t offset = at_.Offset(at_.rows[group]);
    Store<kUnits>(static_cast<T*>(arguments_.y) + offset,
                  [&](int u) { return record.is_skipped ? 0 : state_[group][u].h; });
    if (!arguments_.previous_h) return;
    Store<kUnits>(static_cast<T*>(arguments_.previous_h) + offset,
                  [&](int u) { return record.is_skipped ? 0 : record.previous[u].h; });
    if constexpr (kHasC) {
      Store<kUnits>(static_cast<T*>(arguments_.previous_c) + offset,
                    [&](int u) { return record.previous[u].c; });
    }
    if constexpr (kGates > 1) {  // a lone activation is y
      Store<kUnits * kGates>(static_cast<T*>(arguments_.activations) + offset * kGates,
                             [&](int i) { return record.activations[i / kGates][i % kGates]; });
    }
  }

  __device__ void StoreState() const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.is_real[group])
        StoreStates<kHasC>(arguments_, at_.Offset(at_.state_rows[group]), state_[group]);
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  Place<Tiling> at_;
  Exchange<Tiling::kBlocks, sizeof(Shared::h[0])> exchange_;
  WeightTile weights_[kUnits][kChunks];
  float bias_[kUnits][kGates];
  State state_[kGroups][kUnits];
  Scale scales_[kGroups];
};

}  // namespace jax_cudnn::fused
