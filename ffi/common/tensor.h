// XLA's buffers and dtypes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "xla/ffi/api/ffi.h"

namespace jax_cudnn {

using Buffer = xla::ffi::AnyBuffer;
using DataType = xla::ffi::DataType;
using Shape = std::vector<int64_t>;

int64_t Elements(const Shape& shape);

Shape ShapeOf(const Buffer& buffer);
// As above, for a buffer that must have `rank` axes, none of them empty.
Shape ShapeOf(const Buffer& buffer, const char* name, size_t rank);
void RequireType(const Buffer& buffer, const char* name, DataType dtype, const Shape& shape);

// The kernels' type for a dtype such as "float16".
const char* ElementOf(const std::string& dtype);

std::string ToString(DataType dtype);
std::string ToString(const Shape& shape);

}  // namespace jax_cudnn
