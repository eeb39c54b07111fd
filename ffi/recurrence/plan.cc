#include "recurrence/plan.h"

#include <algorithm>

#include "common/report.h"
#include "common/tensor.h"
#include "jit/plans.h"
#include "recurrence/cluster/layout.h"

namespace jax_cudnn::recurrence {
namespace {

struct Variant {
  std::string name;      // which ends the kernel's name
  std::string exchange;  // as `Exchange` spells it
  std::string header;    // which defines the kernel
};

Variant VariantOf(Exchange exchange, const std::string& pass) {
  if (exchange == Exchange::kGrid) return {"grid", "kGrid", "grid/kernel"};
  if (exchange == Exchange::kPanel) return {"panel", "kPanel", "panel/kernel"};
  if (exchange == Exchange::kCluster) return {"cluster", "kCluster", "cluster/" + pass};
  if (exchange == Exchange::kChunks) return {"chunks", "kChunks", "pointwise/chunks"};
  return {"pointwise", "kNone", "pointwise/serial"};
}

}  // namespace

jit::Source SourceOf(const Problem& problem, const Tiling& tiling, bool is_chained) {
  const Layer layer = problem.ToLayer();
  const std::string pass = problem.is_backward ? "backward" : "forward";
  const auto [name, exchange, header] = VariantOf(tiling.exchange, pass);
  std::ostringstream text;
  text << std::boolalpha << "#include \"recurrence/tiling.h\"\n#include \"common/types.cuh\"\n"
       << "using namespace jax_cudnn::recurrence;\n"
       << "using Element = " << ElementOf(problem.dtype) << ";\n";
  text << "constexpr Layer kLayer = {" << layer.hidden << ", " << layer.directions << ", "
       << layer.starts_reversed << ", " << layer.has_skips << ", " << layer.has_resets << ", "
       << layer.is_training << ", " << layer.is_backward << ", " << layer.is_exact << ", "
       << layer.reductions << ", " << layer.reduction_size << ", " << layer.matmul_count << ", {";
  for (const auto& [gates, operand_units, result_units] : problem.matmuls)
    text << "{" << gates << ", " << operand_units << ", " << result_units << "}, ";
  text << "}, " << layer.inner_batch << ", {\n";
  for (const Arrays& list : layer.lists) {
    text << "  {" << list.count << ", {";
    for (const auto& [type, planes, is_shared, is_present] : std::span(list.arrays, list.count))
      text << "{Type{" << int(type) << "}, " << planes << ", " << is_shared << ", " << is_present
           << "}, ";
    text << "}},\n";
  }
  // A forward matmul's operand has one plane, so a grid never splits it.
  const int split = problem.is_backward || tiling.exchange == Exchange::kPanel ? tiling.split : 1;
  text << "}, " << is_chained << ", {" << layer.feed.inputs << ", " << layer.feed.value_bytes
       << "}};\nconstexpr Tiling kTiling = {Exchange::" << exchange << ", " << tiling.blocks << ", "
       << tiling.block_units << ", " << tiling.sequences << ", " << split << ", " << tiling.is_exact
       << ", " << tiling.room << ", " << tiling.has_stints << ", " << tiling.spare_registers
       << "};\n";
  text << "#include \"recurrence/cell_math.cuh\"\n"
       << problem.cell_source << "#include \"recurrence/" << header << ".cuh\"\n";
  return {Concat("recurrence_", pass, "_", name), text.str()};
}

Plan::Plan(const Problem& problem, const Limits& limits, CUstream stream)
    : tiling_(Solve(limits, problem)),
      kernel_(SourceOf(problem, tiling_), limits.target, stream),
      teams_(Narrow(Teams(problem, tiling_), "the number of teams")),
      resident_teams_(ResidentTeams(limits, tiling_)),
      shared_bytes_(SharedBytes(problem.ToLayer(), tiling_)),
      least_mail_bytes_(LeastMailBytes(problem, tiling_)) {
  Narrow(int64_t{teams_} * tiling_.blocks, "the number of blocks");
  const std::string stints = tiling_.has_stints ? " in stints" : "";
  Report({problem.ToString() + stints, CurrentDevice(), "fused", NameOf(tiling_), 0, {}});
}

Plan Plan::For(const Problem& problem, CUstream stream) {
  return jit::PlanFor(problem, [&] { return Plan(problem, CurrentLimits(stream), stream); });
}

void Plan::Launch(Arguments arguments, std::span<char> mail, CUstream stream) const {
  const int blocks = tiling_.blocks;
  if (tiling_.exchange == Exchange::kNone)
    return kernel_.Launch({teams_ * blocks, 1, kCellThreads, 0, false}, &arguments, stream);
  if (tiling_.exchange == Exchange::kChunks)
    return kernel_.Launch({teams_ * blocks, 1, kChunkThreads, 0, false}, &arguments, stream);
  arguments.mail = mail.data(), arguments.teams = teams_;
  if (tiling_.exchange == Exchange::kCluster) {
    const int clusters = tiling_.has_stints ? resident_teams_ : teams_;
    if (tiling_.has_stints) SetBytes(mail.data(), 0, 4 * kStintCounts, stream);
    kernel_.Launch({clusters * blocks, blocks, kThreads, shared_bytes_, false}, &arguments, stream);
    return;
  }
  const int most = std::min<size_t>(resident_teams_, mail.size() / least_mail_bytes_);
  const int threads = tiling_.exchange == Exchange::kPanel ? kPanelThreads : kThreads;
  while (const int teams = std::min(most, teams_ - arguments.first_team)) {
    SetBytes(mail.data(), 0xff, size_t(teams) * least_mail_bytes_, stream);
    kernel_.Launch({teams * blocks, 1, threads, shared_bytes_, true}, &arguments, stream);
    arguments.first_team += teams;
  }
}

}  // namespace jax_cudnn::recurrence
