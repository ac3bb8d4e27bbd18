// From the binding's calls to plans and launches.
#include "cuda/backend.h"

#include <algorithm>
#include <deque>
#include <map>

#include "core/side_streams.h"
#include "cuda/experts/kernels.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm80/attention.cuh"

namespace fp4::cuda {
namespace {

__global__ void probe_kernel() {}

Card read_card(int device) {
  // PTX for an older card runs here too, but without this card's instructions.
  cudaFuncAttributes probe;
  check(cudaFuncGetAttributes(&probe, probe_kernel),
        "find code for this GPU (rebuild with TORCH_CUDA_ARCH_LIST unset, or naming it)");
  const auto read = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device), "describe the GPU");
    return value;
  };
  const int hardware =
      10 * read(cudaDevAttrComputeCapabilityMajor) + read(cudaDevAttrComputeCapabilityMinor);
  // The clock is in kHz, and the bus moves its width in bits twice in a cycle.
  const int memory_gb_per_s =
      int64_t(read(cudaDevAttrMemoryClockRate)) * read(cudaDevAttrGlobalMemoryBusWidth) / 4'000'000;
  return describe_card(probe.ptxVersion, read(cudaDevAttrMultiProcessorCount), hardware,
                       memory_gb_per_s);
}

constexpr int64_t kMaxSideStreams = 32;  // as many as the hardware has queues

// Streams of our own: one from torch's pool could be another thread's, and in its graph capture.
class SideStream {
 public:
  SideStream() {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "create a stream");
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "create an event");
  }
  SideStream(const SideStream&) = delete;
  ~SideStream() { cudaEventDestroy(event_), cudaStreamDestroy(stream_); }

  cudaStream_t get() const { return stream_; }
  void fork_from(cudaStream_t main) const { order(main, stream_); }
  void join_to(cudaStream_t main) const { order(stream_, main); }

 private:
  void order(cudaStream_t first, cudaStream_t second) const {
    check(cudaEventRecord(event_, first), "record an event");
    check(cudaStreamWaitEvent(second, event_), "wait for an event");
  }

  cudaStream_t stream_;
  cudaEvent_t event_;
};

struct Device {
  Card card;
  std::deque<SideStream> side_streams;
};

// Per thread, so that no call takes a lock.
Device& open_device(int index) {
  thread_local std::map<int, Device> devices;
  auto found = devices.find(index);
  if (found == devices.end()) found = devices.emplace(index, Device{read_card(index), {}}).first;
  return found->second;
}

Queue queue_of(const Context& context) {
  const ContextId id = current_context(context.device);
  return {id, open_device(context.device).card, static_cast<cudaStream_t>(context.stream)};
}

void execute(Product p, const Plan& plan, Scratch& scratch, Matmul& matmul, const Queue& queue) {
  if (p.norm && !applies_norm(p, plan)) p = normalize_x(p, scratch, queue);
  [[maybe_unused]] const int64_t given_k = p.k;
  if (plan.w_pass) p = align_operands(p, plan, scratch, queue);
  switch (plan.kernel) {
    case Kernel::gemv:
      return launch_gemv(p, plan, queue);
    case Kernel::tiny:
      return launch_tiny(p, plan, queue);
    case Kernel::mma:
      return launch_mma(plan.x_pass ? widen_x(p, scratch, queue) : p, plan, queue);
    case Kernel::mma_async:
      return launch_mma_async(p, plan, scratch, queue);
    case Kernel::matmul:
      return launch_matmul(p, plan, scratch, matmul, queue);
#ifdef FP4_WITH_SM90
    case Kernel::skinny:
      return launch_skinny(p, plan, queue);
    case Kernel::wgmma:
      return launch_wgmma(p, plan, scratch, queue);
    case Kernel::wgmma_direct:
      return launch_wgmma_direct(p, given_k, plan, queue);
    case Kernel::wgmma_fp8:
      return launch_wgmma_fp8(p, plan, scratch, queue);
    case Kernel::wgmma_lossy:
      return launch_wgmma_lossy(p, plan, scratch, queue);
    case Kernel::wgmma_w8:
      return launch_wgmma_w8(p, plan, queue);
#endif
    default:
      throw std::logic_error("torch_fp4: the plan names a kernel that was not built");
  }
}

// Zeroes the rows that no offset can reach, and returns the product of the others.
Product reachable_rows(Product p, cudaStream_t stream) {
  const int64_t rows = p.slices == 0 ? 0 : std::min<int64_t>(p.m, INT32_MAX);
  const int64_t row_bytes = result_columns(p) * bits_per_element(p.out.dtype) / 8;
  if (rows < p.m)
    check(cudaMemsetAsync(static_cast<char*>(p.out.data) + rows * row_bytes, 0,
                          (p.m - rows) * row_bytes, stream),
          "zero the result");
  p.m = rows;
  return p;
}

}  // namespace

void multiply(const Product& p, int64_t streams, const Context& context) {
  const Queue queue = queue_of(context);
  const auto enqueue = [&](const Product& part, cudaStream_t stream, Scratch& scratch) {
    const bool is_aside = stream != queue.stream;
    // GEMVs that each filled the card would run in turn, with nothing to hide their ends.
    Card share = queue.card;
    if (is_aside && p.m == 1 && !p.batch_invariant)
      share.sm_count =
          std::max<int>(share.sm_count / std::min({streams, p.slices, kMaxSideStreams}), 1);
    const Plan plan = *choose_plan(part, share, !is_aside);
    execute(part, plan, scratch, context.matmul, {queue.context, queue.card, stream});
  };
  if (p.grouped) {
    if (const Product rest = reachable_rows(p, queue.stream); rest.m > 0)
      enqueue(rest, queue.stream, context.scratch);
    return;
  }
  const auto enqueue_each_slice = [&] {
    SliceScratch scratch(context.scratch);
    for (int64_t slice = 0; slice < p.slices; ++slice)
      enqueue(slice_of(p, slice), queue.stream, scratch.for_next_slice());
  };
  // Some slices may be aligned, and must get the kernel that they would get alone.
  if (streams == 0 && p.batch_invariant && !has_whole_pieces(p)) return enqueue_each_slice();
  if (streams == 0) return enqueue(p, queue.stream, context.scratch);
  // Side streams belong to the primary context, and would escape another's share of the card.
  if (!is_in_primary_context(context.device, queue.stream)) return enqueue_each_slice();
  spread_slices(p, std::min(streams, kMaxSideStreams), open_device(context.device).side_streams,
                queue.stream, context.scratch, enqueue);
}

void quantize(const Quantization& problem, const Context& context) {
  launch_quantize(problem, queue_of(context));
}

void dequantize(const Dequantization& problem, const Context& context) {
  launch_dequantize(problem, queue_of(context));
}

void attend(const Attention& problem, const Context& context) {
  launch_attention(problem, context.scratch, queue_of(context));
}

bool multiply_fp8_weights(const Product& p, const Context& context) {
  const Queue queue = queue_of(context);
  const std::optional<Plan> plan = choose_plan(p, queue.card);
  if (plan) execute(p, *plan, context.scratch, context.matmul, queue);
  return plan.has_value();
}

bool apply_experts(const ExpertLayer& layer, const Context& context) {
  const Queue queue = queue_of(context);
  const std::optional<ExpertsPlan> plan = plan_experts(layer, queue.card);
  if (plan) run_experts(layer, *plan, context.scratch, queue);
  return plan.has_value();
}

}  // namespace fp4::cuda
