#include "binding/routing.h"

#include <atomic>
#include <vector>

#include "routes/choice.h"

namespace fp4::binding {
namespace {

using routes::Offers;
using routes::Route;

// What is known of a device: its offers, then whether it has been asked for them, then how often
// they have been forgotten.
using Known = uint32_t;
constexpr Known kAsked = 1 << 8, kForgotten = 1 << 9;

// The CPU, whose index is -1, then every index that torch can give a GPU.
std::atomic<Known> known_by_device[1 + 128];

Offers ask_offers(Device device) {
  StableIValue stack[] = {StableIValue(int64_t(device.index))};
  check(torch_call_dispatcher("fp4::_offered_routes", "", stack, kTorchAbi), "look for routes");
  return Offers(stack[0]);
}

Offers offers_of(Device device) {
  std::atomic<Known>& known = known_by_device[1 + device.index];
  Known before = known.load(std::memory_order_relaxed);
  if (before & kAsked) return Offers(before);
  const Offers offers = ask_offers(device);
  // If another thread has changed the mode meanwhile, the answer is stale and is not kept.
  known.compare_exchange_strong(before, before | kAsked | offers);
  return offers;
}

routes::Candidate candidate_of(const Product& p) {
  const bool has_epilogue = p.w.global_scale.data || p.x.global_scale.data || p.bias.data;
  return {p.format,
          p.m,
          p.n,
          p.k,
          p.w.layout == CodeLayout::aiter,
          p.out.dtype == Dtype::bfloat16 && !has_epilogue};
}

bool call_route(Route route, const Product& p, std::initializer_list<const Tensor*> inputs,
                const Tensor& out, int64_t streams) {
  constexpr size_t kRequiredInputs = 3;  // an optional one points to a slot of its own
  std::vector<StableIValue> stack;
  for (const Tensor* input : inputs) {
    const StableIValue handle = *input ? StableIValue(input->new_handle()) : 0;
    const bool is_boxed = handle && stack.size() >= kRequiredInputs;
    stack.push_back(is_boxed ? StableIValue(new StableIValue(handle)) : handle);
  }
  stack.insert(stack.end(), {StableIValue(out.new_handle()), StableIValue(route),
                             StableIValue(p.format), StableIValue(p.w.scales.layout),
                             StableIValue(p.x.scales.layout), StableIValue(streams)});
  check(torch_call_dispatcher("fp4::_take_route", "", stack.data(), kTorchAbi), "take a route");
  return uint8_t(stack[0]);
}

}  // namespace

bool take_route(const Product& p, std::initializer_list<const Tensor*> inputs, const Tensor& out,
                int64_t streams) {
  if (!p.quantize_x && p.x.dtype != Dtype::e2m1) return false;
  const Offers offers = offers_of(out.device());
  if (!offers) return false;
  const Route route = routes::choose(candidate_of(p), offers);
  return route != Route::none && call_route(route, p, inputs, out, streams);
}

extern "C" __attribute__((visibility("default"))) void torch_fp4_forget_routes() {
  static std::atomic<Known> times;
  const Known unasked = ++times * kForgotten;
  for (std::atomic<Known>& known : known_by_device) known = unasked;
}

}  // namespace fp4::binding
