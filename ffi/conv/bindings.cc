// Lets Python see which engines are barred, before it chooses cuDNN.
#include "bindings.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "conv/faults.h"

namespace jax_cudnn::conv {

void Expose(nanobind::module_ module) {
  nanobind::class_<Platform>(module, "Platform")
      .def(nanobind::init<int, int, int>())
      .def_ro("cudnn", &Platform::cudnn)
      .def_ro("cublas", &Platform::cublas);
  module.def("loaded_platform", LoadedPlatform);
  module.def("faulty_engines", FaultyEngines);
}

}  // namespace jax_cudnn::conv
