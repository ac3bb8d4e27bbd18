// Where a scale or a code byte lies within one slice. In every layout the offset is a part that
// depends on the row plus a part that depends on the column, so kernels can hoist either.
#pragma once

#include "core/formats.h"

namespace fp4 {

enum class ScaleLayout : uint8_t { row, blocked, aiter };
enum class CodeLayout : uint8_t { row, aiter };

FP4_INLINE constexpr int64_t padded_scale_rows(ScaleLayout layout, int64_t rows) {
  return round_up(rows, layout == ScaleLayout::row       ? 1
                        : layout == ScaleLayout::blocked ? 128
                                                         : 256);
}

FP4_INLINE constexpr int64_t padded_scale_columns(ScaleLayout layout, int64_t columns) {
  return round_up(columns, layout == ScaleLayout::row ? 1 : layout == ScaleLayout::blocked ? 4 : 8);
}

// `row_stride` is the padded column count in the two tiled layouts.
FP4_INLINE constexpr int64_t scale_row_offset(ScaleLayout layout, int64_t row, int64_t row_stride) {
  if (layout == ScaleLayout::row) return row * row_stride;
  if (layout == ScaleLayout::blocked)
    return (row & ~127) * row_stride + (row & 31) * 16 + (row >> 5 & 3) * 4;
  return (row & ~31) * row_stride + (row & 15) * 4 + (row >> 4 & 1);
}

FP4_INLINE constexpr int64_t scale_column_offset(ScaleLayout layout, int64_t column) {
  if (layout == ScaleLayout::row) return column;
  if (layout == ScaleLayout::blocked) return (column >> 2) * 512 + (column & 3);
  return (column >> 3) * 256 + (column & 3) * 64 + (column >> 2 & 1) * 2;
}

FP4_INLINE constexpr int64_t code_row_offset(CodeLayout layout, int64_t row, int64_t row_stride) {
  return layout == CodeLayout::row ? row * row_stride : (row & ~15) * row_stride + (row & 15) * 16;
}

FP4_INLINE constexpr int64_t code_column_offset(CodeLayout layout, int64_t byte) {
  return layout == CodeLayout::row ? byte : (byte >> 4) * 256 + (byte & 15);
}

}  // namespace fp4
