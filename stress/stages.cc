// The part of stages.py that runs inside CUDA's calls, where waiting for Python could deadlock.
#include <array>
#include <map>
#include <mutex>
#include <string>
#include <utility>

namespace {

constexpr int kMaxHandlers = 64;
constexpr int kDriverCalls = 1, kResources = 3, kModuleLoaded = 6;  // as in CUPTI

using Handler = void* (*)(void*);

struct DriverCall {
  int is_exit;
  const char* name;
};

std::array<std::pair<std::string, Handler>, kMaxHandlers> handlers;
int handler_count = 0;
thread_local const std::string* running = nullptr;
std::mutex mutex;
std::map<std::string, int> counts;

template <int kIndex>
void* Watched(void* frame) {
  running = &handlers[kIndex].first;
  void* error = handlers[kIndex].second(frame);
  running = nullptr;
  return error;
}

template <int... kIndex>
Handler WatchedAt(int index, std::integer_sequence<int, kIndex...>) {
  return std::array{Watched<kIndex>...}.at(index);
}

}  // namespace

// A handler like the one given, whose calls of the driver are counted under `name`.
extern "C" Handler watch(const char* name, Handler handler) {
  handlers.at(handler_count) = {name, handler};
  return WatchedAt(handler_count++, std::make_integer_sequence<int, kMaxHandlers>());
}

// CUPTI's callback.
extern "C" void note(void*, int domain, unsigned event, const DriverCall* call) {
  if (!running) return;
  std::lock_guard lock(mutex);
  if (domain == kResources && event == kModuleLoaded) ++counts[*running + " ModuleLoaded"];
  if (domain == kDriverCalls && !call->is_exit) ++counts[*running + " " + call->name];
}

// A line for each handler and function, with its count.
extern "C" const char* report() {
  static std::string text;
  for (const auto& [name, count] : counts) text += name + " " + std::to_string(count) + "\n";
  return text.c_str();
}
