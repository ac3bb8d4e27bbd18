// fp4::_attend, the private op of prepare_for_generation.

#include "core/attention.h"

#include "binding/views.h"

namespace fp4::binding {
namespace {

constexpr int64_t kMostSlots = 1 << 30;  // so that the kernel counts them in 32 bits

// Null if the tensor was left out.
const uint8_t* dense(const Argument& tensor, std::initializer_list<int64_t> sizes,
                     ScalarType dtype) {
  if (!tensor) return nullptr;
  check_array(tensor, sizes, dtype);
  if (!tensor.is_contiguous())
    refuse(tensor.name, " must be contiguous, got strides ", tensor.strides());
  return tensor.data();
}

void attend(Stack stack) {
  const Argument q{stack.tensor(), "q"}, k{stack.tensor(), "k"}, v{stack.tensor(), "v"};
  const Argument rotation{stack.tensor(), "rotation"};
  const Argument keys{stack.tensor(), "keys"}, values{stack.tensor(), "values"};
  const Argument mask{stack.optional_tensor(), "mask"};
  const int64_t held = stack.integer();
  const Argument step{stack.tensor(), "step"};
  const double scale = stack.real();
  const int64_t window = stack.integer();
  const double softcap = stack.real();
  const Argument sinks{stack.optional_tensor(), "sinks"};
  const Argument q_norm{stack.optional_tensor(), "q_norm"};
  const Argument k_norm{stack.optional_tensor(), "k_norm"};
  const double eps = stack.real(), norm_shift = stack.real();

  check_same_device(q, {&k, &v, &rotation, &keys, &values, &mask, &step, &sinks, &q_norm, &k_norm});
  const ScalarType dtype = keys.dtype();
  if (dtype != ScalarType::bfloat16 && dtype != ScalarType::float16)
    refuse("keys must be bfloat16 or float16, got ", dtype);
  if (keys.dim() != 4 || keys.numel() == 0 || keys.sizes()[2] > kMostSlots)
    refuse("keys must be [batch, heads, slots, head size], got ", keys.sizes());
  const int64_t batch = keys.sizes()[0], kv_heads = keys.sizes()[1], capacity = keys.sizes()[2],
                size = keys.columns();
  if (size != 64 && size != 128 && size != 256)
    refuse("the head size must be 64, 128 or 256, got ", size);
  if (q.dim() != 2 || q.columns() == 0 || q.columns() % (kv_heads * size))
    refuse("q must be [batch, a multiple of ", kv_heads * size, "], got ", q.sizes());
  if (held < 0 || held >= capacity) refuse("held must be below ", capacity, ", got ", held);
  if (window < 0) refuse("window must not be negative, got ", window);
  if (bool(q_norm) != bool(k_norm)) refuse("q_norm and k_norm must come together");
  const int64_t heads = q.columns() / size;

  const auto projection = [&](const Argument& tensor, int64_t count, const Argument& norm) {
    check_array(tensor, {batch, count * size}, dtype);
    if (tensor.strides()[1] != 1)
      refuse(tensor.name, " must have dense rows, got strides ", tensor.strides());
    return Attention::Projection{tensor.data(), tensor.strides()[0], dense(norm, {size}, dtype)};
  };
  const auto cache = [&](const Argument& tensor) {
    if (uintptr_t(dense(tensor, {batch, kv_heads, capacity, size}, dtype)) % 16)
      refuse(tensor.name, " must be aligned to 16 bytes");
    return tensor.mutable_data();
  };
  Tensor out = Tensor::empty(q.sizes(), dtype, q.device());
  const Attention problem = {
      .dtype = element_type(dtype),
      .batch = int(batch),
      .heads = int(heads),
      .kv_heads = int(kv_heads),
      .head_size = int(size),
      .q = projection(q, heads, q_norm),
      .k = projection(k, kv_heads, k_norm),
      .v = projection(v, kv_heads, {}),
      .eps = float(eps),
      .norm_shift = float(norm_shift),
      .rotation =
          reinterpret_cast<const float*>(dense(rotation, {batch, 2, size}, ScalarType::float32)),
      .keys = cache(keys),
      .values = cache(values),
      .mask = dense(mask, {batch, capacity}, ScalarType::boolean),
      .capacity = int(capacity),
      .held = int(held),
      .window = int(window ? std::min(window, capacity) : capacity),
      .step = reinterpret_cast<const int32_t*>(dense(step, {1}, ScalarType::int32)),
      .scale = float(scale),
      .softcap = float(softcap),
      .sinks = dense(sinks, {heads}, dtype),
      .out = out.mutable_data()};
  Call(q.device()).run(problem);
  stack.set_result(0, std::move(out));
}

const Registration<attend> kAttend("_attend");

}  // namespace
}  // namespace fp4::binding
