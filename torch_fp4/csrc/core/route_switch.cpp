#include "core/route_switch.h"

#include <atomic>

namespace fp4::routes {
namespace {

std::atomic<bool> enabled{true};

}  // namespace

bool are_enabled() { return enabled.load(std::memory_order_relaxed); }

extern "C" __attribute__((visibility("default"))) void torch_fp4_enable_routes(int on) {
  enabled = on;
}

}  // namespace fp4::routes
