#include "fused/plan.h"

#include <future>
#include <mutex>

#include "common/lru_cache.h"
#include "common/report.h"

namespace jax_cudnn::fused {
namespace {

constexpr size_t kMostPlans = 1024;

Limits MeasureLimits(cudaStream_t stream) {
  Limits limits = {jit::Architecture(),
                   jit::DeviceAttribute(cudaDevAttrMaxRegistersPerBlock),
                   jit::DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                   {}};
  if (!jit::DeviceAttribute(cudaDevAttrClusterLaunch)) return limits;
  const jit::Kernel probe("extern \"C\" __global__ void Kernel() {}", stream);
  for (int blocks = 1; blocks <= kMostClusterBlocks; ++blocks) {
    // Asking for all of a block's shared memory keeps a second block off its multiprocessor.
    limits.resident_clusters.push_back(
        probe.ResidentClusters({1, blocks, kThreads, limits.shared_bytes}));
  }
  return limits;
}

const char* ElementOf(const std::string& dtype) {
  if (dtype == "float16") return "Half";
  if (dtype == "bfloat16") return "BFloat16";
  Require(dtype == "float32", "the fused kernels have no ", dtype, " form");
  return "float";
}

Plan BuildPlan(const Problem& problem, cudaStream_t stream) {
  const Tiling tiling = Solve(MeasureLimits(stream), problem);
  const int64_t clusters = Clusters(problem, tiling);
  Narrow(Narrow(clusters, "the number of clusters") * int64_t{tiling.blocks},
         "the number of blocks");
  const Plan plan = {jit::Kernel(Source(problem, tiling), stream),
                     {int(clusters), tiling.blocks, kThreads,
                      tiling.SharedBytes(problem.recurrent_gates, problem.is_backward)}};
  Report({problem.ToString(), jit::CurrentDevice(), "fused", NameOf(tiling), 0, {}});
  return plan;
}

}  // namespace

Limits LimitsOf(int ordinal) {
  // On a thread of its own, which leaves the caller's current device alone.
  const auto measure = [ordinal] {
    JC_CHECK(cudaSetDevice(ordinal));
    return MeasureLimits(nullptr);
  };
  return std::async(std::launch::async, measure).get();
}

std::string Source(const Problem& problem, const Tiling& tiling) {
  std::ostringstream text;
  text << std::boolalpha << "#include \"arguments.h\"\n#include \"tiling.h\"\n"
       << "#include \"types.cuh\"\nusing namespace jax_cudnn::fused;\n";
  text << "using Element = " << ElementOf(problem.dtype) << ";\n";
  text << "constexpr Layer kLayer = {" << problem.hidden << ", " << problem.directions << ", "
       << problem.starts_reversed << ", " << problem.has_skips << ", " << problem.has_resets << ", "
       << problem.is_training << "};\n";
  text << "constexpr Tiling kTiling = {" << tiling.blocks << ", " << tiling.block_units << ", "
       << tiling.sequences << "};\n";
  text << "#include \"cell_math.cuh\"\n" << problem.cell_source;
  text << "#include \"" << (problem.is_backward ? "backward" : "forward") << ".cuh\"\n";
  return text.str();
}

Plan PlanFor(const Problem& problem, cudaStream_t stream) {
  static std::mutex mutex;
  static auto& plans = *new LruCache<std::pair<int, Problem>, Plan>;
  const auto key = std::pair(jit::CurrentDevice(), problem);
  std::unique_lock lock(mutex);
  if (const Plan* plan = plans.Find(key)) return *plan;
  lock.unlock();  // other devices must go on launching
  const Plan plan = BuildPlan(problem, stream);
  lock.lock();
  return plans.FindOrAdd(key, kMostPlans, [&] { return plan; });
}

}  // namespace jax_cudnn::fused
