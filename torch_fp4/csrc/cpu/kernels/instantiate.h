// Builds every kernel for one instruction set.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/blocked.h"
#include "cpu/kernels/direct.h"
#include "cpu/kernels/spans.h"

namespace fp4::cpu {

template <class Isa, Format kFormat>
constexpr Kernels kKernels = {
    SpanKernels<Isa, kFormat>::quantize,
    SpanKernels<Isa, kFormat>::dequantize,
    {DirectProduct<Isa, kFormat>::expand_x, DirectProduct<Isa, kFormat>::multiply, Isa::kLanes},
    {SpanKernels<Isa, kFormat>::expand_x, BlockedProduct<Isa, kFormat>::multiply,
     BlockedProduct<Isa, kFormat>::kPanelColumns},
};

// A constant expression, so that loading the library runs no code built with the set's flags.
template <class Isa>
constexpr InstructionSet kInstructionSet = {Isa::kName, kKernels<Isa, Format::nvfp4>,
                                            kKernels<Isa, Format::mxfp4>};

}  // namespace fp4::cpu
