#include "recurrence/solver.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "recurrence/cluster/layout.h"
#include "recurrence/costs.h"
#include "recurrence/grid/layout.h"
#include "recurrence/panel/layout.h"

namespace jax_cudnn::recurrence {
namespace {

// A matmul thread's registers in a cluster: for each tile of weights, and for all else.
constexpr int kClusterTileRegisters = 16, kOtherRegisters = 40;
// A cell thread has registers for this many units, over all its groups.
constexpr int kMaxThreadCells = 8;

// A target such as "sm_90a" or "compute_75" gives 90 or 75.
int ArchitectureOf(const Limits& limits) {
  return std::atoi(limits.target.c_str() + limits.target.find('_') + 1);
}

bool IsScaled(const Problem& problem) {
  return problem.dtype == "float32" && !problem.has_exact_matmuls;
}

// A grid's layout was timed on Hopper. These many more registers keep it from spilling elsewhere,
// by the compiled kernels: each group has its addresses, and each scaled word its scale.
int WantedSpare(const Limits& limits, const Problem& problem, const Tiling& tiling) {
  if (tiling.exchange != Exchange::kGrid || ArchitectureOf(limits) == 90) return 0;
  if (tiling.is_exact) return 32 * (tiling.Groups() - 1);
  if (!IsScaled(problem)) return tiling.Groups() > 2 ? 16 : 0;
  const Layer layer = problem.ToLayer();
  int chunks = 0;
  for (int k = 0; k < layer.matmul_count; ++k)
    chunks = std::max(chunks, GridLayout{layer, tiling}.Matmul(k).StageChunks());
  return 8 * (2 + tiling.Groups() + chunks / 4 + (ArchitectureOf(limits) >= 120));
}

// The weights that make way go to shared memory, as far as that has room.
int GrantedSpare(const Limits& limits, const Problem& problem, Tiling tiling) {
  tiling.spare_registers = WantedSpare(limits, problem, tiling);
  while (tiling.spare_registers > 0 && SharedBytes(problem.ToLayer(), tiling) > limits.shared_bytes)
    tiling.spare_registers -= kTileRegisters;
  return tiling.spare_registers;
}

bool FitsCluster(const Layer& layer, const Tiling& tiling) {
  int registers = kOtherRegisters;
  for (int k = 0; k < layer.matmul_count; ++k) {
    const WeightTiles tiles = ClusterLayout{layer, tiling}.Weights(k);
    const int warp_rows = tiles.WarpRows(), block_rows = tiling.block_units / 32;
    // Backward, a warp's rows go to whole blocks or to a part of one.
    const bool is_aligned =
        !layer.is_backward || warp_rows % block_rows == 0 || block_rows % warp_rows == 0;
    if (!is_aligned || tiles.rows % warp_rows != 0 || tiles.BusyWarps() > kMatmulWarps)
      return false;
    registers += kClusterTileRegisters * tiling.Width() * warp_rows * tiles.WarpColumns();
  }
  return registers <= kThreadRegisters;
}

bool FitsGrid(const Layer& layer, const Tiling& tiling) {
  return tiling.split <= tiling.blocks && GridLayout{layer, tiling}.FreeRegisters() >= 0;
}

// Only a lone matmul may spill, and at most the last slab of each turn, whose first hides its copy.
bool FitsPanels(const Layer& layer, const Tiling& tiling) {
  for (int k = 0; k < layer.matmul_count; ++k) {
    const PanelMatmul matmul = PanelLayout{layer, tiling}.Matmul(k);
    const int most_spilled = layer.matmul_count == 1 ? matmul.Slabs() / kTurnSlabs : 0;
    if (matmul.Columns() > kMaxPanelColumns || matmul.SpilledSlabs() > most_spilled) return false;
  }
  return true;
}

bool Fits(const Limits& limits, Layer layer, const Tiling& tiling) {
  if (layer.feed.inputs > 0 && tiling.exchange != Exchange::kCluster) return false;
  if (tiling.Units() < layer.hidden || tiling.ThreadUnits() > kUnitAlignment ||
      tiling.ThreadUnits() * tiling.Groups() > kMaxThreadCells ||
      kThreadRegisters * kThreads > limits.registers || ResidentTeams(limits, tiling) == 0)
    return false;
  return std::ranges::all_of(std::array{false, true}, [&](bool is_backward) {
    layer.is_backward = is_backward;
    const auto fits = tiling.exchange == Exchange::kGrid    ? FitsGrid
                      : tiling.exchange == Exchange::kPanel ? FitsPanels
                                                            : FitsCluster;
    return fits(layer, tiling) && SharedBytes(layer, tiling) <= limits.shared_bytes;
  });
}

bool GainsByStints(const Limits& limits, const Problem& problem, const Tiling& tiling) {
  if (tiling.exchange != Exchange::kCluster || !problem.is_long) return false;
  Tiling with = tiling;
  with.has_stints = true;
  const int resident = ResidentTeams(limits, tiling);
  return Teams(problem, tiling) > resident && resident <= kStintCounts - 64 &&
         SharedBytes(problem.ToLayer(), tiling) + kStintBytes <= limits.shared_bytes &&
         LeastMailBytes(problem, with) <= problem.mail_bytes &&
         PaceOf(limits, problem, with) < 0.9f * PaceOf(limits, problem, tiling);
}

// Each of these spreads the same work over more blocks than the one before.
std::vector<Tiling> PointwiseTilings(const Layer& layer) {
  // A block takes the longest run of a row that leaves few threads idle.
  int run = kCellThreads;
  while (CeilDiv(layer.hidden, run) * run > layer.hidden * 9 / 8) run /= 2;
  std::vector<Tiling> tilings = {
      {Exchange::kNone, CeilDiv(layer.hidden, run), run, kCellThreads / run, 1}};
  for (const int units : {32, 16, 8})
    tilings.push_back({Exchange::kChunks, CeilDiv(layer.hidden, units), units, 1, 1});
  return tilings;
}

}  // namespace

std::string NameOf(const Tiling& tiling) {
  if (tiling.exchange == Exchange::kNone) return "pointwise";
  if (tiling.exchange == Exchange::kChunks) return Concat("chunks_", tiling.block_units);
  const std::string sizes = Concat("x", tiling.block_units, "x", tiling.sequences);
  if (tiling.exchange == Exchange::kCluster) return Concat("cluster_", tiling.blocks, sizes);
  return Concat(tiling.exchange == Exchange::kGrid ? "grid_" : "panel_", tiling.split, sizes);
}

int64_t LeastMailBytes(const Problem& problem, const Tiling& tiling) {
  const Layer layer = problem.ToLayer();
  const int64_t units = problem.members * problem.directions * problem.batch * problem.hidden;
  if (tiling.has_stints) return 4 * (kStintCounts + problem.states * units);
  if (tiling.exchange == Exchange::kPanel)
    return PanelLayout{layer, tiling}.MailBytes(layer.matmul_count);
  return tiling.IsCooperative() ? GridLayout{layer, tiling}.MailBytes(layer.matmul_count) : 0;
}

int SharedBytes(const Layer& layer, const Tiling& tiling) {
  if (tiling.exchange == Exchange::kPanel)
    return PanelLayout{layer, tiling}.SharedBytes(layer.matmul_count);
  if (tiling.exchange == Exchange::kGrid)
    return GridLayout{layer, tiling}.SharedBytes(layer.matmul_count);
  const ClusterLayout layout = {layer, tiling};
  return layout.SharedBytes(layer.matmul_count) + layout.FeedBytes();
}

int64_t Teams(const Problem& problem, const Tiling& tiling) {
  return problem.members * problem.directions * ((problem.batch - 1) / tiling.sequences + 1);
}

int ResidentTeams(const Limits& limits, const Tiling& tiling) {
  if (tiling.IsCooperative()) return limits.resident_blocks / tiling.blocks;
  // The blocks of a pointwise tiling never wait for each other, so any positive number will do.
  return tiling.exchange == Exchange::kCluster ? limits.resident_clusters[tiling.blocks - 1] : 1;
}

int64_t Waves(const Limits& limits, const Tiling& tiling, int64_t networks, int64_t batch) {
  const int64_t teams = networks * ((batch - 1) / tiling.sequences + 1);
  return (teams - 1) / ResidentTeams(limits, tiling) + 1;
}

std::vector<Tiling> Tilings(const Limits& limits, const Layer& layer) {
  if (!layer.HasStages() && !limits.resident_clusters.empty()) return PointwiseTilings(layer);
  // Older tensor cores lack the shapes and types of the quick matmuls.
  if (ArchitectureOf(limits) < 80 && layer.matmul_count > 0 && !layer.is_exact) return {};
  // An exact matmul's cost grows with each sequence, so small and odd counts are worth having too.
  const auto counts = [&](std::vector<int> always, std::vector<int> if_exact) {
    if (layer.is_exact) always.insert(always.end(), if_exact.begin(), if_exact.end());
    return always;
  };
  std::vector<Tiling> tilings;
  for (int blocks = 1; blocks <= std::ssize(limits.resident_clusters); ++blocks) {
    for (const int units : {32, 64, 128}) {
      for (const int sequences : counts({4, 8, 16}, {1, 2, 6, 10, 12, 14, 18, 20}))
        tilings.push_back({Exchange::kCluster, blocks, units, sequences, 1, layer.is_exact});
    }
  }
  for (const int split : {1, 2, 4}) {
    for (const int units : {16, 32, 64}) {
      for (const int sequences : counts({8, 16, 24, 32}, {1, 2, 4}))
        tilings.push_back({Exchange::kGrid, CeilDiv(layer.hidden, units), units, sequences, split,
                           layer.is_exact});
    }
  }
  const auto is_too_large = [&](const Tiling& tiling) { return !Fits(limits, layer, tiling); };
  std::erase_if(tilings, is_too_large);
  // Panels are slow on a small batch, so they are never a layer's only tilings.
  if (tilings.empty() || layer.is_exact || layer.reductions > 0 || layer.matmul_count == 0)
    return tilings;
  for (const int split : {1, 2, 4, 8}) {
    const int blocks = CeilDiv(layer.hidden, kPanelUnits * split) * split;
    tilings.push_back({Exchange::kPanel, blocks, kPanelUnits, 64 * kPanelWarpgroups, split, false,
                       limits.shared_bytes});
  }
  std::erase_if(tilings, is_too_large);
  return tilings;
}

Tiling Solve(const Limits& limits, const Problem& problem) {
  const Layer layer = problem.ToLayer();
  std::vector<Tiling> tilings = Tilings(limits, layer);
  // A cluster's exchange is far quicker, but exact matmuls may need more of the GPU.
  const bool needs_no_grid =
      !layer.is_exact && !std::ranges::all_of(tilings, &Tiling::IsCooperative);
  std::erase_if(tilings, [&](const Tiling& tiling) {
    if (tiling.exchange == Exchange::kChunks && !problem.is_affine) return true;
    return problem.tiling.empty() ? needs_no_grid && tiling.exchange == Exchange::kGrid
                                  : problem.tiling != NameOf(tiling);
  });
  for (Tiling& tiling : tilings) {
    tiling.has_stints = GainsByStints(limits, problem, tiling);
    tiling.spare_registers = GrantedSpare(limits, problem, tiling);
  }
  std::erase_if(tilings, [&](const Tiling& tiling) {
    return tiling.exchange == Exchange::kPanel &&
           LeastMailBytes(problem, tiling) > problem.mail_bytes;
  });
  Require(!tilings.empty(), "no fused kernel ", problem.tiling,
          " fits this cell, hidden size and device");
  if (!layer.HasStages()) {
    return *std::find_if(tilings.begin(), tilings.end() - 1, [&](const Tiling& tiling) {
      return Teams(problem, tiling) * tiling.blocks >= limits.resident_blocks * 9 / 10;
    });
  }
  return std::ranges::min(tilings, {}, [&](const Tiling& tiling) {
    // A tiling that may spill must promise a good deal more than one that won't.
    const int lacking = WantedSpare(limits, problem, tiling) - tiling.spare_registers;
    // So must a panel beside a cluster, since it moves its rows in short pieces.
    const bool is_doubtful = needs_no_grid && tiling.exchange == Exchange::kPanel;
    return PaceOf(limits, problem, tiling) * (1 + lacking / 64.f + 0.15f * is_doubtful);
  });
}

float FeedMicroseconds(const Limits& limits, const Problem& fed, int64_t steps) {
  const auto is_allowed = [&](const Tiling& t) {
    return fed.tiling.empty() || fed.tiling == NameOf(t);
  };
  if (std::ranges::none_of(Tilings(limits, fed.ToLayer()), is_allowed)) return INFINITY;
  Problem unfed = fed;
  unfed.feed_inputs = 0;
  const auto pace = [&](const Problem& each) { return PaceOf(limits, each, Solve(limits, each)); };
  return 2 * kStartMicroseconds + steps * (pace(fed) - pace(unfed)) -
         UnfedMicroseconds(fed.ToLayer(), fed.members * steps * fed.batch);
}

float PaceOf(const Limits& limits, const Problem& problem, const Tiling& tiling) {
  const float step = StepMicroseconds(problem.ToLayer(), tiling, problem.unit_registers) *
                     (IsScaled(problem) ? ScalingSlowdown(tiling) : 1);
  if (!tiling.has_stints)
    return step * Waves(limits, tiling, problem.members * problem.directions, problem.batch);
  return step * Teams(problem, tiling) / ResidentTeams(limits, tiling) +
         2 * kStartMicroseconds / kLongSteps;
}

}  // namespace jax_cudnn::recurrence
