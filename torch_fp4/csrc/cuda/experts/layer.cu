// Launches the kernels of a layer of experts: a sort, the two projections, and a weighted sum. With
// very few tokens, the gemv kernel needs only the two projections.
//
// The first projection calls let_next_kernel_start() only after wait_for_previous_kernel(). So the
// later kernels may read the routing and the weights before their own wait.
#include "cuda/experts/kernels.cuh"

namespace fp4::cuda {
namespace {

// Every chunk uses it again.
struct Workspace {
  SortedRouting sorted;
  uint8_t *intermediate, *results = nullptr;
  void* fp8_pass = nullptr;

  Workspace(const ExpertLayer& layer, const ExpertsPlan& plan, Scratch& scratch) {
    const int64_t rows = plan.chunk_tokens * layer.top_k;
    const int64_t intermediate_bytes = round_up(2 * rows * layer.intermediate_size(), 256);
    const int64_t result_bytes = round_up(2 * rows * layer.hidden_size(), 256);
    const int64_t table_bytes = rows * (sizeof(SortedTile) + 2 * sizeof(int)) + sizeof(int);
    const bool sorts = plan.kernel != ExpertsKernel::gemv;
    intermediate = static_cast<uint8_t*>(
        scratch.allocate(intermediate_bytes + (sorts ? result_bytes + table_bytes : 0)));
    if (!sorts) return;
    results = intermediate + intermediate_bytes;
    sorted.tiles = reinterpret_cast<SortedTile*>(results + result_bytes);
    sorted.token_of_row = reinterpret_cast<int*>(sorted.tiles + rows);
    sorted.row_of_assignment = sorted.token_of_row + rows;
    sorted.tile_count = sorted.row_of_assignment + rows;
    if (plan.kernel == ExpertsKernel::lossy)
      fp8_pass = scratch.allocate(
          std::max(fp8_pass_bytes(layer.gate_up, rows), fp8_pass_bytes(layer.down, rows)));
  }
};

template <class T>
T* advance(T* data, int64_t elements, int element_bits) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(data) + elements * element_bits / 8);
}

// The layer for the tokens from `first` on, as many as a chunk takes.
ExpertLayer chunk_of(ExpertLayer layer, int64_t first, int64_t most) {
  Assignments& a = layer.assignments;
  a.experts = advance(a.experts, first * layer.top_k, a.is_int64 ? 64 : 32);
  a.weights = advance(a.weights, first * layer.top_k, bits_per_element(a.weight_dtype));
  layer.x.data = layer.x.row(0, first);
  layer.out.data =
      advance(layer.out.data, first * layer.out.row_stride, bits_per_element(layer.out.dtype));
  layer.tokens = std::min(layer.tokens - first, most);
  return layer;
}

void run_chunk(const ExpertLayer& layer, const ExpertsPlan& plan, const Workspace& workspace,
               const Queue& queue) {
  const Routing routing = {layer.assignments,    int(layer.tokens * layer.top_k),
                           int(layer.experts()), plan.tile_tokens,
                           Divisor(layer.top_k), workspace.sorted};
  const Dtype dtype = layer.x.dtype;
  Projection gate_up = {layer.gate_up, layer.activation, routing};
  gate_up.p.x = layer.x;
  gate_up.p.out = {workspace.intermediate, dtype, 0, layer.intermediate_size(), 1};
  Projection down = {layer.down, Activation::none, routing};
  down.p.x = {workspace.intermediate, dtype, CodeLayout::row, 0, 2 * layer.intermediate_size()};
  down.p.out = {workspace.results, dtype, 0, layer.hidden_size(), 1};

  if (plan.kernel == ExpertsKernel::gemv) {
    down.p.out = layer.out;
    launch_experts_gemv(gate_up, queue);
    return launch_experts_gemv(down, queue);
  }
  launch_experts_sort(routing, queue);
  if (plan.kernel == ExpertsKernel::stream) {
    launch_experts_stream(gate_up, plan.gate_up_k_split, queue);
    launch_experts_stream(down, plan.down_k_split, queue);
  } else {
#ifdef FP4_WITH_SM90
    for (const Projection* projection : {&gate_up, &down}) {
      plan.kernel == ExpertsKernel::lossy && projection->p.k <= kLongestFp8Chain
          ? launch_experts_lossy(*projection, workspace.fp8_pass, queue)
          : launch_experts_wgmma(*projection, queue);
    }
#else
    throw std::logic_error("torch_fp4: the plan names a kernel that was not built");
#endif
  }
  launch_experts_sum(down, layer.out, queue);
}

}  // namespace

void run_experts(const ExpertLayer& layer, const ExpertsPlan& plan, Scratch& scratch,
                 const Queue& queue) {
  const Workspace workspace(layer, plan, scratch);
  for (int64_t first = 0; first < layer.tokens; first += plan.chunk_tokens)
    run_chunk(chunk_of(layer, first, plan.chunk_tokens), plan, workspace, queue);
}

}  // namespace fp4::cuda
