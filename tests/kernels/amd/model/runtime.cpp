// The HIP runtime, and the way in: this file takes the CPU back end's place, so that the ops run
// CPU tensors through the HIP back end.
//
// A stream does nothing until something waits for it, and a call waits only for the main stream.
// Work on a side stream that was not joined is therefore never done.
#include <hip/hip_runtime.h>

#include <bit>
#include <cstring>
#include <deque>
#include <mutex>

#include "cpu/backend.h"
#include "hip/backend.h"

#if defined(__gfx950__)
constexpr int kGfx = 950;
#else
constexpr int kGfx = 942;
#endif

struct Stream {
  std::deque<std::function<void()>> pending;
  size_t enqueued = 0;

  void run_until(size_t count) {
    while (enqueued - pending.size() < count) {
      const auto work = std::move(pending.front());
      pending.pop_front();
      work();
    }
  }
};

struct Event {
  Stream* stream = nullptr;
  size_t count = 0;
};

void enqueue(hipStream_t stream, std::function<void()> work) {
  stream->pending.push_back(std::move(work));
  ++stream->enqueued;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  *properties = kGfx == 950 ? hipDeviceProp_t{"gfx950:sramecc+:xnack-", 256}
                            : hipDeviceProp_t{"gfx942:sramecc+:xnack-", 304};
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) {
  return *stream = new Stream, hipSuccess;
}
hipError_t hipStreamDestroy(hipStream_t stream) { return delete stream, hipSuccess; }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned) {
  return *event = new Event, hipSuccess;
}
hipError_t hipEventDestroy(hipEvent_t event) { return delete event, hipSuccess; }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  *event = {stream, stream->enqueued};
  return hipSuccess;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned) {
  enqueue(stream, [recorded = *event] { recorded.stream->run_until(recorded.count); });
  return hipSuccess;
}

hipError_t hipMemsetAsync(void* data, int byte, size_t count, hipStream_t stream) {
  enqueue(stream, [=] { std::memset(data, byte, count); });
  return hipSuccess;
}

namespace fp4::cpu {
namespace {

// Memory that a kernel reads without having written it then gives NaN.
struct PoisonedScratch final : Scratch {
  explicit PoisonedScratch(Scratch& source) : source(source) {}
  void* allocate(size_t bytes) override { return std::memset(source.allocate(bytes), 0xFF, bytes); }

  Scratch& source;
};

int matmul_calls = 0;

// torch has no bfloat16 matmul with float32 output on the CPU, and it would not wait its turn on
// the model's stream.
struct StreamMatmul final : Matmul {
  explicit StreamMatmul(Stream& stream) : stream(stream) {}

  void multiply(const Operand& x, const void* w, float* sums, int64_t m, int64_t n,
                int64_t k) override {
    const auto value = [](const void* bfloat16s, int64_t index) {
      return std::bit_cast<float>(uint32_t(static_cast<const uint16_t*>(bfloat16s)[index]) << 16);
    };
    ++matmul_calls;
    enqueue(&stream, [=] {
      for (int64_t token = 0; token < m; ++token) {
        for (int64_t row = 0; row < n; ++row) {
          float sum = 0;
          for (int64_t i = 0; i < k; ++i) sum += value(x.row(0, token), i) * value(w, row * k + i);
          sums[token * n + row] = sum;
        }
      }
    });
  }

  Stream& stream;
};

template <class Call>
void run_on_model(const Context& context, Call call) {
  static std::mutex one_workgroup;
  const std::lock_guard lock(one_workgroup);
  PoisonedScratch scratch(context.scratch);
  Stream main;
  StreamMatmul matmul(main);
  call(hip::Context{0, &main, scratch, matmul});
  main.run_until(main.enqueued);
}

// The binding keeps `streams` from the CPU back end.
int64_t side_streams = 0;

}  // namespace

void multiply(const Product& product, const Context& context) {
  run_on_model(context, [&](const auto& on) { hip::multiply(product, side_streams, on); });
}

void quantize(const Quantization& problem, const Context& context) {
  run_on_model(context, [&](const auto& on) { hip::quantize(problem, on); });
}

void dequantize(const Dequantization& problem, const Context& context) {
  run_on_model(context, [&](const auto& on) { hip::dequantize(problem, on); });
}

#pragma GCC visibility push(default)
extern "C" void torch_fp4_model_use_streams(int count) { side_streams = count; }
extern "C" int torch_fp4_model_matmul_calls() { return matmul_calls; }
extern "C" int torch_fp4_model_gfx() { return kGfx; }
#pragma GCC visibility pop

}  // namespace fp4::cpu
