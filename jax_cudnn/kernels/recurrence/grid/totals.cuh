// A grid's reductions. Each block posts its part, and a sequence's lanes share out the polling.
#pragma once

#include "recurrence/grid/mail.cuh"
#include "recurrence/stages.cuh"

namespace grid {

// A block's partial result. It keeps all its bits, because the phase has a word of its own.
struct Part {
  void Post(char* to) const {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(bits));
  }
  void Poll(const char* from) {
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(bits) : "l"(from));
  }

  static Part Of(float value, uint32_t phase) {
    return {uint64_t{phase} << 32 | __float_as_uint(value)};
  }
  bool HasPhase(uint32_t phase) const { return (bits >> 32 & 1) == phase; }
  float Value() const { return __uint_as_float(uint32_t(bits)); }

  uint64_t bits;
};

template <int s>
class Totals {
  using R = Reduction<s>;
  static constexpr int kLaneParts = CeilDiv(kBlocks, kSequenceLanes);
  static constexpr int kMessageBytes = kLayout.TotalBytes();
  static constexpr int kTeamBytes = kLayout.MailBytes(kMatmuls);

 public:
  Totals(const Arguments& arguments, const Place& at)
      : at_(at),
        start_(static_cast<char*>(arguments.mail) + blockIdx.x / kBlocks * kTeamBytes +
               R::kStage.index * 2 * kGroups * kMessageBytes +
               at.sequence * kBlocks * sizeof(Part)) {}

  void Publish(int group, int step, const float (&parts)[R::kSize]) const {
#pragma unroll
    for (int n = 0; n < R::kSize; ++n) {
      if (at_.lane == 0) Part::Of(parts[n], PhaseOf(step)).Post(At(group, step, n, BlockInTeam()));
    }
  }

  void Collect(int group, int step, float (&totals)[R::kSize]) const {
    const auto block = [&](int i) { return i % kLaneParts * kSequenceLanes + at_.lane; };
    const auto address = [&](int i) { return At(group, step, i / kLaneParts, block(i)); };
    Part parts[R::kSize * kLaneParts];
#pragma unroll
    for (int i = 0; i < R::kSize * kLaneParts; ++i) {
      parts[i] = Part::Of(R::Neutral(), PhaseOf(step));
      if (block(i) < kBlocks) parts[i].Poll(address(i));
    }
    AwaitAll(parts, PhaseOf(step), address);
#pragma unroll
    for (int n = 0; n < R::kSize; ++n) {
      float total = parts[n * kLaneParts].Value();
#pragma unroll
      for (int i = 1; i < kLaneParts; ++i)
        total = R::Combine(total, parts[n * kLaneParts + i].Value());
      totals[n] = R::OverSequence(total);
    }
  }

 private:
  char* At(int group, int step, int n, unsigned block) const {
    return start_ + ((step & 1) * kGroups + group) * kMessageBytes +
           (n * kGroupSize * kBlocks + block) * sizeof(Part);
  }

  const Place& at_;
  char* const start_;
};

}  // namespace grid
