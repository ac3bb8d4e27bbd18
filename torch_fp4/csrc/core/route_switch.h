// Whether a vendor's library may be used at all. The planners ask before they offer torch's matmul.
#pragma once

namespace fp4::routes {

// False under TORCH_FP4_ROUTES=off.
bool are_enabled();

}  // namespace fp4::routes
