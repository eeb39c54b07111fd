#include "common/report.h"

#include <deque>
#include <mutex>

namespace jax_cudnn {
namespace {

constexpr size_t kMaxReports = 1024;

struct ReportLog {
  std::mutex mutex;
  std::deque<PlanReport> reports;
};

ReportLog& Log() {
  static auto* log = new ReportLog;
  return *log;
}

}  // namespace

void Report(PlanReport report) {
  std::lock_guard lock(Log().mutex);
  if (Log().reports.size() == kMaxReports) Log().reports.pop_front();
  Log().reports.push_back(std::move(report));
}

std::vector<PlanReport> Reports() {
  std::lock_guard lock(Log().mutex);
  return {Log().reports.begin(), Log().reports.end()};
}

}  // namespace jax_cudnn
