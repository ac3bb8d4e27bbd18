// fp4::_fused_experts, which fp4::experts tries first. It makes that op's checks, as
// torch_fp4/_checks/experts.py does, and returns None where the back end has no fused kernels.

#include "core/experts.h"

#include "binding/product_checks.h"
#include "binding/views.h"

namespace fp4::binding {
namespace {

struct Weights {
  const Argument &codes, &scale, &global_scale, &bias;

  Scales scales() const { return {scale, ScaleLayout::row, Rows{codes.leading_sizes(), 1}}; }
};

Activation parse_activation(const String& text) {
  const std::string_view name = text.view();
  if (name == "swiglu") return Activation::swiglu;
  if (name == "geglu") return Activation::geglu;
  if (name == "geglu_tanh") return Activation::geglu_tanh;
  if (name == "relu2") return Activation::relu2;
  refuse("activation must be 'swiglu', 'geglu', 'geglu_tanh' or 'relu2', got '", name, "'");
}

void check_routing(const Argument& x, const Argument& index, const Argument& weights) {
  check_float("x", x.dtype());
  if (x.dim() != 2) refuse("x must have shape [T, H], got shape ", x.sizes());
  if (index.dtype() != ScalarType::int32 && index.dtype() != ScalarType::int64)
    refuse("top_k_index must be int32 or int64, got ", index.dtype());
  if (index.dim() != 2 || index.sizes()[0] != x.sizes()[0])
    refuse("top_k_index must have shape [T, k] to match x of shape ", x.sizes(), ", got shape ",
           index.sizes());
  check_floats(weights, Shape(index.sizes()));
}

void check_stacks(const Argument& x, const Argument& gate_up, const Argument& down, bool gated) {
  check_codes(gate_up), check_codes(down);
  if (down.dim() != 3 || down.sizes()[1] != x.columns())
    refuse("down must have shape [E, H, I/2] to match x of shape ", x.sizes(), ", got shape ",
           down.sizes());
  const Shape shape({}, {down.sizes()[0], (gated ? 4 : 2) * down.columns(), x.columns() / 2});
  if (shape != gate_up.sizes() || x.columns() % 2 != 0)
    refuse("gate_up must have shape ", gated ? "[E, 2I, H/2]" : "[E, I, H/2]",
           " to match down of shape ", down.sizes(), ", got shape ", gate_up.sizes());
}

Format check_weights(const Weights& w, const String& given) {
  const Format format = check_scales(given, w.codes, {w.scales()});
  check_global_scale(w.global_scale, w.codes.leading_sizes());
  check_bias(w.bias, w.codes.leading_sizes());
  return format;
}

Gate check_activation(Activation activation, const GateArguments& gate, const Argument& gate_up) {
  if (activation != Activation::swiglu && (gate.alpha != 1 || gate.limit || gate.up_shift != 0))
    refuse("alpha, limit and up_shift must have their defaults unless activation is 'swiglu'");
  if (activation != Activation::relu2) return check_gate(gate, gate_up);
  if (gate.interleaved)
    refuse("interleaved must be False for 'relu2', which has no gate, got True");
  return {};
}

Product view_weights(const Weights& w, Format format, Call& call) {
  const Scales scales = w.scales();
  Product p;
  p.format = format;
  p.slices = scales.rows.slices(), p.n = scales.rows.per_slice(), p.k = 2 * w.codes.columns();
  p.w = view_operand(w.codes, scales.rows, call);
  p.w.scales = view_scales(scales, p.k / block_size(format), call);
  p.w.global_scale = view_global_scale(w.global_scale, scales.rows, call);
  p.bias = view_bias(w.bias, call);
  return p;
}

void fused_experts(Stack stack) {
  const Argument x{stack.tensor(), "x"}, index{stack.tensor(), "top_k_index"},
      weights{stack.tensor(), "top_k_weights"};
  const Argument gate_up{stack.tensor(), "gate_up"}, gate_up_scale{stack.tensor(), "gate_up_scale"};
  const Argument down{stack.tensor(), "down"}, down_scale{stack.tensor(), "down_scale"};
  const Argument gate_up_global_scale{stack.optional_tensor(), "gate_up_global_scale"},
      down_global_scale{stack.optional_tensor(), "down_global_scale"};
  const Argument gate_up_bias{stack.optional_tensor(), "gate_up_bias"},
      down_bias{stack.optional_tensor(), "down_bias"};
  const String given_format = stack.optional_string(), activation_name = stack.string();
  const GateArguments given_gate = {stack.boolean(), stack.real(), stack.optional_real(),
                                    stack.real()};
  const ScalarType dtype = stack.optional_dtype().value_or(x.dtype());
  const String precision = stack.string();
  const Weights first = {gate_up, gate_up_scale, gate_up_global_scale, gate_up_bias},
                second = {down, down_scale, down_global_scale, down_bias};

  check_same_device(x, {&index, &weights, &gate_up, &gate_up_scale, &down, &down_scale,
                        &gate_up_global_scale, &down_global_scale, &gate_up_bias, &down_bias});
  check_routing(x, index, weights);
  const Activation activation = parse_activation(activation_name);
  check_stacks(x, gate_up, down, activation != Activation::relu2);
  const Format format = check_weights(first, given_format),
               down_format = check_weights(second, given_format);
  if (down_format != format && down.numel() > 0)
    refuse("down must be ", format, " as gate_up is, got scales for ", down_format);
  const Gate gate = check_activation(activation, given_gate, gate_up);
  const bool fp8 = allows_fp8(precision);
  check_float("out_dtype", dtype);
  if (x.device().is_cpu() || index.numel() == 0 || down.numel() == 0)
    return stack.set_optional_result(0, {});

  Call call(x.device());
  Tensor out = Tensor::empty(x.sizes(), dtype, x.device());
  const Rows tokens = {x.leading_sizes(), 0};
  ExpertLayer layer = {
      .tokens = x.sizes()[0],
      .top_k = index.columns(),
      .x = view_operand(x, tokens, call),
      .assignments = {view_contiguous(index, call), index.dtype() == ScalarType::int64,
                      view_contiguous(weights, call), element_type(weights.dtype())},
      .gate_up = view_weights(first, format, call),
      .down = view_weights(second, format, call),
      .activation = activation,
      .out = *view_output(out, tokens),
      .batch_invariant = is_batch_invariant(),
      .allows_fp8 = fp8};
  layer.gate_up.gate = gate;
  stack.set_optional_result(0, call.try_to_run(layer) ? std::move(out) : Tensor());
}

const Registration<fused_experts> kFusedExperts("_fused_experts");

}  // namespace
}  // namespace fp4::binding
