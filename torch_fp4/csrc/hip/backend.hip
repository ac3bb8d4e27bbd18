// The HIP back end's entry points. They plan each call from the binding, and launch its kernels.
#include <map>
#include <string_view>

#include "core/side_streams.h"
#include "hip/backend.h"
#include "hip/kernels.h"

namespace fp4::hip {
namespace {

// The runtime spreads all streams over a few hardware queues, so more would gain nothing.
constexpr int64_t kMaxSideStreams = 8;

class SideStream {
 public:
  SideStream() {
    check(hipEventCreateWithFlags(&marker_, hipEventDisableTiming), "create an event");
    check(hipStreamCreateWithFlags(&stream_, hipStreamNonBlocking), "create a stream");
  }
  SideStream(const SideStream&) = delete;
  ~SideStream() { (void)hipStreamDestroy(stream_), (void)hipEventDestroy(marker_); }

  hipStream_t get() const { return stream_; }
  void fork_from(hipStream_t main) const { make_wait(stream_, main); }
  void join_to(hipStream_t main) const { make_wait(main, stream_); }

 private:
  void make_wait(hipStream_t follower, hipStream_t leader) const {
    check(hipEventRecord(marker_, leader), "record an event");
    check(hipStreamWaitEvent(follower, marker_, 0), "wait for an event");
  }

  hipEvent_t marker_;
  hipStream_t stream_;
};

Card read_card(int index) {
  hipDeviceProp_t properties;
  check(hipGetDeviceProperties(&properties, index), "describe the GPU");
  const std::string_view name = properties.gcnArchName;  // such as "gfx950:sramecc+:xnack-"
  for (const int gfx : {942, 950}) {
    if (name.starts_with("gfx" + std::to_string(gfx))) return {gfx, properties.multiProcessorCount};
  }
  throw std::runtime_error("torch_fp4 has AMD kernels for gfx942 and gfx950 only, got a " +
                           std::string(name) + " GPU. Move the tensors to the CPU.");
}

struct Device {
  explicit Device(int index) : card(read_card(index)) {}

  Card card;
  std::deque<SideStream> side_streams;
};

// Per thread, so that no call takes a lock or meets another thread's graph capture.
Device& device_of(const Context& context) {
  thread_local std::map<int, Device> devices;
  return devices.try_emplace(context.device, context.device).first->second;
}

// Refuses a card that has no code here before anything is launched on it.
hipStream_t stream_of(const Context& context) {
  device_of(context);
  return static_cast<hipStream_t>(context.stream);
}

void execute(const Product& p, const Card& card, const Context& context, hipStream_t stream) {
  Scratch& scratch = context.scratch;
  if (p.k == 0 || p.slices == 0) return launch_reduce(p, nullptr, 0, stream);
  if (p.norm) return execute(normalize_x(p, scratch, stream), card, context, stream);
  const bool is_torchs_stream = stream == context.stream;
  if (const std::optional<Slabs> slabs = is_torchs_stream ? choose_matmul(p) : std::nullopt)
    return launch_matmul(p, *slabs, scratch, context.matmul, stream);

  const Plan plan = choose_plan(p, card);
  const auto launch_gemm = plan.variant.unit == Unit::scaled ? launch_scaled : launch_bf16;
  if (plan.k_split == 1) return launch_gemm(p, plan, Epilogue(p), scratch, stream);

  void* partials =
      scratch.allocate(p.slices * plan.k_split * p.m * partial_columns(p) * sizeof(float));
  launch_gemm(p, plan, Epilogue(p, partials), scratch, stream);
  launch_reduce(p, static_cast<const float*>(partials), plan.k_split, stream);
}

}  // namespace

void multiply(const Product& p, int64_t streams, const Context& context) {
  Device& device = device_of(context);
  const auto main = static_cast<hipStream_t>(context.stream);
  const auto enqueue = [&](const Product& slices, hipStream_t stream, Scratch& scratch) {
    execute(slices, device.card, {context.device, context.stream, scratch, context.matmul}, stream);
  };
  if (streams == 0) return enqueue(p, main, context.scratch);
  spread_slices(p, std::min(streams, kMaxSideStreams), device.side_streams, main, context.scratch,
                enqueue);
}

void quantize(const Quantization& problem, const Context& context) {
  launch_quantize(problem, stream_of(context));
}

void dequantize(const Dequantization& problem, const Context& context) {
  launch_dequantize(problem, stream_of(context));
}

}  // namespace fp4::hip
