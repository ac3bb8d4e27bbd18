#include "binding/checks.h"

namespace fp4::binding {
namespace {

using AllScales = std::initializer_list<Scales>;

int64_t tiled_bytes(const Scales& scales, int64_t k, Format format) {
  return scales.rows.slices() * padded_scale_rows(scales.layout, scales.rows.per_slice()) *
         padded_scale_columns(scales.layout, k / block_size(format));
}

bool size_fits(const Scales& scales, int64_t k, Format format) {
  if (k % block_size(format) != 0) return false;
  if (scales.layout == ScaleLayout::row)
    return Shape(scales.rows.sizes, {k / block_size(format)}) == scales.tensor.sizes();
  return scales.tensor.numel() == tiled_bytes(scales, k, format);
}

std::string expected_size(const Scales& scales, int64_t k, Format format) {
  if (scales.layout == ScaleLayout::row)
    return concatenate("shape ", Shape(scales.rows.sizes, {k / block_size(format)}), " for ",
                       format);
  return concatenate(tiled_bytes(scales, k, format), " elements for ", format);
}

std::optional<Format> format_of_dtype(const Argument& scales) {
  switch (scales.dtype()) {
    case ScalarType::uint8:
      return std::nullopt;
    case ScalarType::float8_e4m3fn:
      return Format::nvfp4;
    case ScalarType::float8_e8m0fnu:
      return Format::mxfp4;
    default:
      refuse(scales.name, " must be float8_e4m3fn, float8_e8m0fnu or uint8, got ", scales.dtype(),
             scales.dtype() == ScalarType::float8_e4m3fnuz
                 ? "; that type has another bias, so view it as uint8 if its bytes are NVFP4 "
                   "scales, and convert it to float8_e4m3fn if its values are"
                 : "");
  }
}

Format infer_format(const Argument& codes, int64_t k, AllScales all_scales) {
  for (const Scales& scales : all_scales) {
    if (!scales.tensor) continue;
    if (const auto format = format_of_dtype(scales.tensor)) return *format;
    if (scales.layout == ScaleLayout::aiter) return Format::mxfp4;
  }
  if (k % block_size(Format::mxfp4) != 0) return Format::nvfp4;
  for (const Scales& scales : all_scales) {
    if (!scales.tensor) continue;
    const bool nvfp4 = size_fits(scales, k, Format::nvfp4);
    const bool mxfp4 = size_fits(scales, k, Format::mxfp4);
    if (nvfp4 != mxfp4) return nvfp4 ? Format::nvfp4 : Format::mxfp4;
    if (!nvfp4)
      refuse(scales.tensor.name, " must have ", expected_size(scales, k, Format::nvfp4), " or ",
             expected_size(scales, k, Format::mxfp4), ", got shape ", scales.tensor.sizes());
  }
  if (codes.numel() == 0) return Format::nvfp4;  // either gives the same result
  const Argument& first = all_scales.begin()->tensor;
  refuse("format must be given, as uint8 ", first.name, " of shape ", first.sizes(),
         " fits both nvfp4 and mxfp4");
}

void check_scales_fit(const Scales& scales, int64_t k, Format format) {
  const Argument& tensor = scales.tensor;
  if (format_of_dtype(tensor).value_or(format) != format)
    refuse(tensor.name, " must be ", format == Format::nvfp4 ? "float8_e4m3fn" : "float8_e8m0fnu",
           " or uint8 for ", format, ", got ", tensor.dtype());
  check_layout_serves(tensor.name, scales.layout, format);
  if (!size_fits(scales, k, format))
    refuse(tensor.name, " must have ", expected_size(scales, k, format), ", got shape ",
           tensor.sizes());
  // Its shape says nothing about the order of its bytes, so a copy could not put them right.
  if (scales.layout != ScaleLayout::row && !tensor.is_contiguous())
    refuse(tensor.name, " must be contiguous in a tiled layout, got shape ", tensor.sizes(),
           " with strides ", tensor.strides());
}

}  // namespace

Format parse_format(const String& text) {
  const std::string_view name = text.view();
  if (name == "nvfp4") return Format::nvfp4;
  if (name == "mxfp4") return Format::mxfp4;
  refuse("format must be 'nvfp4' or 'mxfp4', got '", name, "'");
}

Rule parse_rule(const String& text, Format format) {
  if (!text) return default_rule(format);
  const std::string_view name = text.view();
  if (name == "search") return Rule::search;
  if (format == Format::nvfp4) {
    if (name == "max") return Rule::max;
    refuse("rule must be 'max' or 'search' for nvfp4, got '", name, "'");
  }
  if (name == "even") return Rule::even;
  if (name == "floor") return Rule::floor;
  if (name == "rceil") return Rule::rceil;
  refuse("rule must be 'even', 'floor', 'rceil' or 'search' for mxfp4, got '", name, "'");
}

CodeLayout parse_code_layout(const char* name, const String& text) {
  if (!text) return CodeLayout::row;
  const std::string_view layout = text.view();
  if (layout == "row") return CodeLayout::row;
  if (layout == "aiter") return CodeLayout::aiter;
  refuse(name, " must be 'row' or 'aiter', got '", layout, "'");
}

ScaleLayout parse_scale_layout(const char* name, const String& text) {
  if (!text) return ScaleLayout::row;
  const std::string_view layout = text.view();
  if (layout == "row") return ScaleLayout::row;
  if (layout == "blocked") return ScaleLayout::blocked;
  if (layout == "aiter") return ScaleLayout::aiter;
  refuse(name, " must be 'row', 'blocked' or 'aiter', got '", layout, "'");
}

void check_float(const char* name, ScalarType dtype) {
  if (!is_float(dtype)) refuse(name, " must be bfloat16, float16 or float32, got ", dtype);
}

void check_codes(const Argument& codes) {
  if (!is_codes(codes.dtype()))
    refuse(codes.name, " must be uint8 or float4_e2m1fn_x2, got ", codes.dtype());
}

void check_not_scalar(const Argument& tensor) {
  if (tensor.dim() == 0) refuse(tensor.name, " must have at least 1 dimension, got shape []");
}

void check_same_device(const Argument& first, std::initializer_list<const Argument*> others) {
  for (const Argument* other : others) {
    if (*other && other->device() != first.device())
      refuse(other->name, " must be on the device of ", first.name, ", ", first.device(), ", got ",
             other->device());
  }
}

void check_whole_blocks(const Argument& tensor, int64_t k, Format format) {
  if (k % block_size(format) != 0)
    refuse(tensor.name, " must have K a multiple of ", block_size(format), " for ", format,
           ", got K = ", k);
}

void check_layout_serves(const char* name, ScaleLayout layout, Format format) {
  if (layout == ScaleLayout::aiter && format == Format::nvfp4)
    refuse(name, "_layout must be 'row' or 'blocked' for nvfp4, got 'aiter'");
}

void check_global_scale(const Argument& global_scale, Dims rows) {
  if (!global_scale) return;
  if (global_scale.dtype() != ScalarType::float32)
    refuse(global_scale.name, " must be float32, got ", global_scale.dtype());
  const auto broadcasts = [](int64_t size, int64_t full) { return size == 1 || size == full; };
  if (global_scale.numel() != 1 && !std::ranges::equal(global_scale.sizes(), rows, broadcasts))
    refuse(global_scale.name, " must have one element, or broadcast to ", rows,
           " with as many dimensions, got shape ", global_scale.sizes());
}

Format check_scales(const String& given, const Argument& codes, AllScales all_scales) {
  const int64_t k = 2 * codes.columns();
  const Format format = given ? parse_format(given) : infer_format(codes, k, all_scales);
  check_whole_blocks(codes, k, format);
  for (const Scales& scales : all_scales) {
    if (scales.tensor) check_scales_fit(scales, k, format);
  }
  return format;
}

}  // namespace fp4::binding
