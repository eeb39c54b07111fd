// Lets Python compile a pass ahead of its first call.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "depthwise/problem.h"

namespace jax_cudnn::depthwise {

void Expose(nanobind::module_ module) {
  module.def("sources", [](nanobind::dict attributes) {
    const Problem problem = ReadProblem(Attributes{attributes});
    std::vector<std::string> sources = {problem.Source()};
    if (problem.form.finds_dw) sources.push_back(problem.SourceOfTotal());
    return sources;
  });
}

}  // namespace jax_cudnn::depthwise
