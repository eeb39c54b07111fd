#include "common/tensor.h"

#include <algorithm>
#include <numeric>

#include "common/error.h"

namespace jax_cudnn {

int64_t Elements(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

Shape ShapeOf(const Buffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

Shape ShapeOf(const Buffer& buffer, const char* name, size_t rank) {
  Shape shape = ShapeOf(buffer);
  if (shape.size() != rank || buffer.element_count() == 0) {
    Require(false, name, " must have ", rank, " axes, none empty, got ", ToString(shape));
  }
  return shape;
}

void RequireType(const Buffer& buffer, const char* name, DataType dtype, const Shape& shape) {
  if (buffer.element_type() == dtype && std::ranges::equal(buffer.dimensions(), shape)) return;
  Require(false, name, " must be ", ToString(dtype), ToString(shape), ", got ",
          ToString(buffer.element_type()), ToString(ShapeOf(buffer)));
}

const char* ElementOf(const std::string& dtype) {
  if (dtype == "float16") return "Half";
  if (dtype == "bfloat16") return "BFloat16";
  Require(dtype == "float32", "the fused kernels have no ", dtype, " form");
  return "float";
}

std::string ToString(DataType dtype) {
  switch (dtype) {
    case DataType::F16:
      return "float16";
    case DataType::BF16:
      return "bfloat16";
    case DataType::F32:
      return "float32";
    case DataType::F64:
      return "float64";
    default:
      return Concat(dtype);
  }
}

std::string ToString(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += Concat(text.empty() ? "" : ",", size);
  return Concat("[", text, "]");
}

}  // namespace jax_cudnn
