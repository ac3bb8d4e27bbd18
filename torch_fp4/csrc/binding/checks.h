// The checks that the ops share. torch_fp4/_checks makes the same ones, in the same order and
// words, for tensors that hold no data.
#pragma once

#include <optional>

#include "binding/refuse.h"
#include "binding/stack.h"
#include "core/problem.h"

namespace fp4::binding {

// A tensor argument, perhaps left out, with the name that refusals call it by.
struct Argument : Tensor {
  const char* name;
};

// The leading dimensions of a tensor, split into those that count slices and those that count rows.
struct Rows {
  Dims sizes;
  size_t slice_dims;

  int64_t slices() const { return count(sizes.first(slice_dims)); }
  int64_t per_slice() const { return count(sizes.subspan(slice_dims)); }
};

// The block scales of some rows.
struct Scales {
  const Argument& tensor;
  ScaleLayout layout;
  Rows rows;
};

Format parse_format(const String& text);
Rule parse_rule(const String& text, Format format);
CodeLayout parse_code_layout(const char* name, const String& text);
ScaleLayout parse_scale_layout(const char* name, const String& text);

// For the private ops. A tensor that was left out passes.
inline void check_array(const Argument& tensor, std::initializer_list<int64_t> sizes,
                        ScalarType dtype) {
  if (tensor && (Shape({}, sizes) != tensor.sizes() || tensor.dtype() != dtype))
    refuse(tensor.name, " must be ", dtype, " ", Dims(sizes), ", got ", tensor.dtype(), " ",
           tensor.sizes());
}

// The float types that kernels read and write.
inline bool is_float(ScalarType dtype) {
  return ScalarType::bfloat16 <= dtype && dtype <= ScalarType::float32;
}

inline bool is_any_float(ScalarType dtype) {
  return ScalarType::bfloat16 <= dtype && dtype <= ScalarType::float64;
}

inline bool is_codes(ScalarType dtype) {
  return dtype == ScalarType::uint8 || dtype == ScalarType::float4_e2m1fn_x2;
}

void check_float(const char* name, ScalarType dtype);
void check_codes(const Argument& codes);
void check_not_scalar(const Argument& tensor);
void check_same_device(const Argument& first, std::initializer_list<const Argument*> others);
void check_whole_blocks(const Argument& tensor, int64_t k, Format format);
void check_layout_serves(const char* name, ScaleLayout layout, Format format);
void check_global_scale(const Argument& global_scale, Dims rows);

// Returns the format that was given or that the scales imply, having checked them against it.
// Scales that were left out are passed over.
Format check_scales(const String& given, const Argument& codes,
                    std::initializer_list<Scales> all_scales);

}  // namespace fp4::binding
