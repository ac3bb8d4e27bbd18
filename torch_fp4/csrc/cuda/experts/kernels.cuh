// The launchers of a layer of experts.
#pragma once

#include "cuda/common/launch.cuh"
#include "cuda/experts/projection.cuh"

namespace fp4::cuda {

// For the down projection it also takes the weighted sum, so `p.out` is the layer's result.
void launch_experts_gemv(const Projection& projection, const Queue& queue);

// Without the gemv kernel, the sort runs first, and then one of the other three for each
// projection.
void launch_experts_sort(const Routing& routing, const Queue& queue);
void launch_experts_stream(const Projection& projection, int k_split, const Queue& queue);
void launch_experts_wgmma(const Projection& projection, const Queue& queue);
// With its first pass, for which `scratch` has `fp8_pass_bytes`.
void launch_experts_lossy(Projection projection, void* scratch, const Queue& queue);

// From the down projection's rows to the tokens' rows in `out`.
void launch_experts_sum(const Projection& down, const FloatView<void>& out, const Queue& queue);

// Runs the whole layer, a chunk of tokens at a time.
void run_experts(const ExpertLayer& layer, const ExpertsPlan& plan, Scratch& scratch,
                 const Queue& queue);

// Calls `body` with the format and x's type as compile-time constants.
template <class Body>
void with_experts_types(const Product& p, Body body) {
  with_format(p.format, [&](auto format) {
    with_constant<Dtype::bfloat16, Dtype::float16>(p.x.dtype,
                                                   [&](auto dtype) { body(format, dtype); });
  });
}

}  // namespace fp4::cuda
