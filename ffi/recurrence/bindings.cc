// Lets Python ask what a device can run, and compile a pass ahead of its first call.
#include "bindings.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "recurrence/chain/plan.h"
#include "recurrence/costs.h"
#include "recurrence/plan.h"

namespace jax_cudnn::recurrence {

namespace nb = nanobind;

void Expose(nb::module_ module) {
  nb::class_<Limits>(module, "Limits")
      .def(nb::init<std::string, int, int, std::vector<int>, int>(), nb::arg("target"),
           nb::arg("registers"), nb::arg("shared_bytes"), nb::arg("resident_clusters"),
           nb::arg("resident_blocks"))
      .def_ro("target", &Limits::target)
      .def_ro("resident_clusters", &Limits::resident_clusters)
      .def_ro("resident_blocks", &Limits::resident_blocks);
  nb::class_<Tiling>(module, "Tiling")
      .def_prop_ro("name", NameOf)
      .def_prop_ro("units", &Tiling::Units)
      .def_ro("blocks", &Tiling::blocks)
      .def_ro("sequences", &Tiling::sequences);
  nb::class_<Problem>(module, "Problem")
      .def(
          "__init__",
          [](Problem* self, nb::dict attributes, int64_t members, int64_t batch, int64_t steps) {
            new (self) Problem(ReadProblem(Attributes{attributes}, members, batch, steps));
          },
          nb::arg("attributes"), nb::arg("members"), nb::arg("batch"), nb::arg("steps") = 1);
  module.def("limits_of", LimitsOf, nb::call_guard<nb::gil_scoped_release>());
  module.def("pretend", Pretend);
  module.def("tilings", [](const Limits& limits, int64_t hidden, const Matmuls& matmuls,
                           int64_t reductions, int64_t reduction_size, bool is_exact) {
    return Tilings(limits, LayerOf(hidden, matmuls, reductions, reduction_size, is_exact));
  });
  module.def("step_microseconds", [](const Limits& limits, int64_t hidden, const Matmuls& matmuls,
                                     int64_t reductions, int64_t reduction_size, bool is_exact,
                                     int64_t networks, int64_t batch) {
    const Layer layer = LayerOf(hidden, matmuls, reductions, reduction_size, is_exact);
    float least = INFINITY;
    for (const Tiling& tiling : Tilings(limits, layer)) {
      const int64_t waves = Waves(limits, tiling, networks, batch);
      least = std::min(least, waves * StepMicroseconds(layer, tiling, /*unit_registers=*/0));
    }
    return least;
  });
  module.def("solve", Solve);
  module.def("feed_microseconds", FeedMicroseconds);
  module.def("mail_bytes", [](const Limits& limits, const Problem& problem) {
    const Tiling tiling = Solve(limits, problem);
    const int64_t teams = std::min<int64_t>(Teams(problem, tiling), ResidentTeams(limits, tiling));
    return LeastMailBytes(problem, tiling) * (tiling.IsCooperative() ? teams : 1);
  });
  module.def("source", [](const Problem& problem, const Tiling& tiling) {
    return SourceOf(problem, tiling).Text();
  });
  module.def("kernel_name", [](const Problem& problem, const Tiling& tiling) {
    return SourceOf(problem, tiling).name;
  });
  nb::class_<Chain>(module, "Chain")
      .def("__init__",
           [](Chain* self, nb::dict attributes) {
             new (self) Chain(ReadChain(Attributes{attributes}));
           })
      .def_prop_ro("counts", CountsOf)
      .def("runs", [](const Chain& chain, const Limits& limits) { return Runs(limits, chain); })
      .def("sources", [](const Chain& chain, const Limits& limits) {
        std::vector<std::pair<std::string, std::string>> named;
        for (const jit::Source& source : SourcesOf(chain, Arrange(limits, chain)))
          named.emplace_back(source.name, source.Text());
        return named;
      });
}

}  // namespace jax_cudnn::recurrence
