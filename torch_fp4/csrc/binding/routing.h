// Hands a product to torch_fp4/_dispatch/routes, if routes/choice.h says so.
#pragma once

#include <initializer_list>

#include "binding/tensor.h"
#include "core/problem.h"

namespace fp4::binding {

// Returns whether a route has written `out`. `inputs` are the op's tensors in the schema's order.
// Python is asked once what a device offers; where that is nothing, a call costs one comparison.
bool take_route(const Product& product, std::initializer_list<const Tensor*> inputs,
                const Tensor& out, int64_t streams);

}  // namespace fp4::binding
