// The Python module: the table of handlers, versions, and the plan report.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "common/arena.h"
#include "common/tuning.h"
#include "fused/plan.h"
#include "handlers.h"

namespace jax_cudnn {
namespace {

namespace nb = nanobind;

template <void (*kBody)(Call&), Stage kStage>
nb::capsule Entry() {
  XLA_FFI_Handler* entry = [](XLA_FFI_CallFrame* frame) {
    static const auto* bound = Bind(kBody, kStage).release();
    return bound->Call(frame);
  };
  return nb::capsule(reinterpret_cast<void*>(entry));
}

template <void (*kBody)(Call&)>
nb::dict Handler() {
  nb::dict stages;
  stages["initialize"] = Entry<kBody, Stage::kInitialize>();
  stages["execute"] = Entry<kBody, Stage::kExecute>();
  return stages;
}

nb::dict Handlers() {
  nb::dict handlers;
  handlers["jax_cudnn_rnn_inference"] = Handler<rnn::Inference>();
  handlers["jax_cudnn_rnn_forward"] = Handler<rnn::Forward>();
  handlers["jax_cudnn_rnn_backward"] = Handler<rnn::Backward>();
  handlers["jax_cudnn_fused_forward"] = Handler<fused::Forward>();
  handlers["jax_cudnn_fused_backward"] = Handler<fused::Backward>();
  handlers["jax_cudnn_conv_forward"] = Handler<conv::Forward>();
  handlers["jax_cudnn_conv_backward_data"] = Handler<conv::BackwardData>();
  handlers["jax_cudnn_conv_backward_weights"] = Handler<conv::BackwardWeights>();
  handlers["jax_cudnn_ctc_loss"] = Handler<ctc::LossAndGradient>();
  handlers["jax_cudnn_lrn_forward"] = Handler<lrn::Forward>();
  handlers["jax_cudnn_lrn_backward"] = Handler<lrn::Backward>();
  return handlers;
}

nb::list Plans() {
  nb::list plans;
  for (const PlanReport& report : Reports()) {
    nb::dict plan;
    plan["problem"] = report.problem;
    plan["device"] = report.device;
    plan["implementation"] = report.implementation;
    plan["algorithm"] = report.algorithm;
    plan["workspace_bytes"] = report.workspace_bytes;
    plan["candidates"] = report.candidates;
    plans.append(plan);
  }
  return plans;
}

nb::tuple CudnnVersion() {
  const size_t version = cudnnGetVersion();
  return nb::make_tuple(version / 10000, version / 100 % 100, version % 100);
}

// (0, 0) if there is no driver.
nb::tuple DriverVersion() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return nb::make_tuple(version / 1000, version / 10 % 100);
}

}  // namespace
}  // namespace jax_cudnn

NB_MODULE(_native, module) {
  using namespace jax_cudnn;
  module.def("handlers", Handlers);
  module.def("plans", Plans);
  module.def("cudnn_version", CudnnVersion);
  module.def("driver_version", DriverVersion);
  module.def("fused_tilings", fused::Tilings);
  module.def("largest_fused_hidden", fused::LargestHidden);
  module.def("set_arena_limit", SetArenaLimit);
  module.def("arena_bytes", ArenaBytes);
}
