// One projection of a layer of experts, on Hopper's wgmma, with the dense kernels' consumer loops.
//
// Shapes: many tokens for each expert. x is bfloat16, or float16 with NVFP4.
// Layout: TMA cannot gather, so it copies only the codes. The producer warps gather the tokens'
//   rows with cp.async, into the same swizzled layout that TMA would give. Under precision="fp8"
//   the first pass has gathered them, and TMA copies those too.
// Work split: blocks are persistent, and take the sort's tiles in turn. A tile uses the narrowest
//   of kExpertsWidths that holds its tokens. Its loads are issued during the previous tile.
// Limit: the tensor cores, or the epilogue when k is short.
#include "cuda/experts/kernels.cuh"
#include "cuda/sm90/fp8_math.cuh"
#include "cuda/sm90/fp8_pass.cuh"
#include "cuda/sm90/memory_order.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

constexpr int kRows = kExpertsWgmmaTile.rows, kTokens = kExpertsWgmmaTile.tokens;
constexpr int kBoxTokens = 32;
using ExactShape = Shape<Kernel::wgmma_direct, kRows, kTokens, true>;
using LossyShape = Shape<Kernel::wgmma_lossy, kRows, kTokens, true>;

template <class Math>
constexpr bool kIsLossy = std::is_same_v<typename Math::S, LossyShape>;

struct Parameters {
  BoxSource w, x;  // x only under precision="fp8", like the tops
  Divisor row_tiles;
  int last_first_row, stages;
  Fp8Arguments math;
  Projection projection;
};

// A tile of tokens, and one of weight rows.
struct Task {
  SortedTile tokens;
  int first_own_row, first_row;  // the last tile is shifted back, and overlaps the previous one

  // All that the main loop reads of it.
  FP4_DEVICE Work work(const Parameters& in) const {
    return {.group = {tokens.expert}, .first_row = first_row, .end_stage = in.stages};
  }
};

FP4_DEVICE uint32_t count_tasks(const Parameters& in) {
  return warp_uniform(load_from_l2(in.projection.routing.sorted.tile_count)) * in.row_tiles.value;
}

// Blocks that run at the same time share their tokens, which thus stay in L2. Three lanes load a
// field of the tile each, and two keep the task's index and the number of tasks. So a task that is
// still being loaded takes a single register.
class PendingTask {
 public:
  // Past the end it stands for the last task, which is safe to prefetch for.
  FP4_DEVICE PendingTask(const Parameters& in, int index, int tasks)
      : field_(lane() == kIndex ? index : tasks) {
    const SortedTile* tile =
        in.projection.routing.sorted.tiles + in.row_tiles.quotient(min(index, tasks - 1));
    load_from_l2_if(lane() < kIndex, &tile->expert + lane(), field_);
  }

  FP4_DEVICE bool exists() const { return field(kIndex) < field(kTasks); }
  FP4_DEVICE PendingTask next(const Parameters& in) const {
    return PendingTask(in, field(kIndex) + gridDim.x, field(kTasks));
  }

  FP4_DEVICE Task get(const Parameters& in) const {
    const int row = in.row_tiles.remainder(field(kIndex)) * kRows;
    return {{field(0), field(1), field(2)}, row, min(row, in.last_first_row)};
  }

 private:
  static constexpr int kIndex = 3, kTasks = 4;  // lanes

  FP4_DEVICE int field(int lane) const { return __shfl_sync(kAllLanes, field_, lane); }

  int field_;
};

// Where k is short, the consumers would ask for a task's scales too late.
FP4_DEVICE void prefetch_first_scales(const Projection& in, const Task& task) {
  const auto& scales = in.p.w.scales;
  const uint8_t* first = scales.data + task.tokens.expert * scales.slice_stride;
#pragma unroll 1
  for (uint32_t row = task.first_row + lane(); row < min(task.first_row + kRows, int(in.p.n));
       row += kWarpSize)
    prefetch_to_l2(
        row_address(first, in.stored_row(row & ~1) + row % 2 * in.next_row, scales.row_stride));
}

// Eight lanes copy 128 bytes of a token, and the warp four tokens at a time.
class TokenCopier {
  using S = ExactShape;

 public:
  FP4_DEVICE void find_rows(const Projection& in, const SortedTile& tile) {
#pragma unroll
    for (int i = 0, token = lane(); i < kRounds; ++i, token += kWarpSize) {
      rows_[i] = token < tile.rows ? tile.first_row + token : -1;
      if (in.is_first() && token < tile.rows)
        rows_[i] = load_from_l2(in.routing.sorted.token_of_row + rows_[i]);
    }
  }

  // What lies past the end of k or past the last token becomes zeros.
  FP4_DEVICE void copy(const Product& p, int tokens, int index, uint32_t stage) const {
    const uint32_t token = lane() / 8, chunk = lane() % 8;
    const uint32_t to = stage + token * kTokenBoxBytes + (chunk ^ token) * 16;
    const uint32_t byte = index * S::kTokenBoxes * kTokenBoxBytes + chunk * 16, end = 2 * p.k;
    const uint8_t* first = materialize(p.x.data + byte);
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (i * kWarpSize >= tokens) break;
#pragma unroll
      for (int j = 0; j < kWarpSize; j += 4) {
        const int row = __shfl_sync(kAllLanes, rows_[i], j + token);
        const uint8_t* from = row_address(first, row, p.x.row_stride);
        const uint32_t own = (to ^ j % 8 * 16) + (i * kWarpSize + j) * kTokenBoxBytes;
#pragma unroll
        for (int box = 0; box < S::kTokenBoxes; ++box)
          copy_chunk_or_zeros(own + box * S::kTokenBoxSize, from + box * kTokenBoxBytes,
                              row >= 0 && byte + box * kTokenBoxBytes < end);
      }
    }
  }

 private:
  static constexpr int kRounds = S::kTokens / kWarpSize;

  int rows_[kRounds];  // of x, or negative
};

// Each producer warp always fills the same pipeline stage. Only the thread that issued a cp.async
// can wait for it, and then fence it for the tensor cores.
FP4_DEVICE void produce(const Parameters& in, SharedMemory<ExactShape> shared, int slot) {
  using S = ExactShape;
  static_assert(S::kStages == kGroupThreads / kWarpSize);
  const uint32_t stage = shared.stage(slot), full = shared.full(slot);
  const uint32_t tasks = count_tasks(in);
  uint32_t parity = 1;
  int i = slot;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < tasks; index += gridDim.x, i -= in.stages) {
    if (i >= in.stages) continue;
    const Task task = PendingTask(in, index, tasks).get(in);
    if (i == 0) prefetch_first_scales(in.projection, task);
    TokenCopier tokens;
    tokens.find_rows(in.projection, task.tokens);
#pragma unroll 1
    for (; i < in.stages; i += S::kStages, parity ^= 1) {
      wait_for_phase(shared.empty(slot), parity);
      if (is_elected()) {
        arrive_expecting(full, S::kRows * S::kCodeBytes);
        in.w.copy(stage + S::kCodesOffset, full, task.tokens.expert, task.first_row,
                  i * S::kCodeBytes);
      }
      tokens.copy(in.projection.p, task.tokens.rows, i, stage);
      wait_for_chunks();
      fence_before_copies();
      arrive(full);
    }
  }
}

// The first producer warp does it all. A tile's last box may reach into the next one's tokens.
FP4_DEVICE void produce(const Parameters& in, SharedMemory<LossyShape> shared, int warp) {
  using S = LossyShape;
  const uint32_t tasks = count_tasks(in);
  if (warp > 0 || blockIdx.x >= tasks) return;
  RingWriter<S> ring(shared, 0);
  PendingTask pending(in, blockIdx.x, tasks);
#pragma unroll 1
  do {
    const Task task = pending.get(in);
    pending = pending.next(in);
    prefetch_first_scales(in.projection, task);
    const int tokens = round_up(task.tokens.rows, kBoxTokens);
#pragma unroll 1
    for (int i = 0; i < in.stages; ++i) {
      uint32_t full;
      const uint32_t stage = ring.claim(tokens, S::kTokenBoxes, S::kStages, full);
      if (!is_elected()) continue;
      in.w.copy(stage + S::kCodesOffset, full, task.tokens.expert, task.first_row,
                i * S::kCodeBytes);
#pragma unroll 1
      for (int token = 0; token < tokens; token += kBoxTokens)
        in.x.copy(stage + token * kTokenBoxBytes, full, 0, task.tokens.first_row + token,
                  i * kTokenBoxBytes);
    }
  } while (pending.exists());
}

// The factors of a tile's tokens. The warp loads them together, and distributes them by shuffles.
template <int kWidth>
class TokenFactors {
 public:
  FP4_DEVICE void load(const Product& p, const SortedTile& tile) {
#pragma unroll
    for (int i = 0, token = lane(); i < std::size(bits_); ++i, token += kWarpSize)
      load_if<4>(token < tile.rows, p.x.global_scale.data + tile.first_row + token, bits_[i]);
  }

  FP4_DEVICE void apply(float (&sums)[kWidth / 8][4]) const {
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const int token = i / 2 * 8 + i % 2;
      const float factor =
          __uint_as_float(__shfl_sync(kAllLanes, bits_[token / kWarpSize], token + lane() % 4 * 2));
      sums[i / 2][i % 2] *= factor, sums[i / 2][2 + i % 2] *= factor;
    }
  }

 private:
  uint32_t bits_[ceil_div(kWidth, kWarpSize)] = {};
};

template <class Math, Dtype kDtype>
class Consumer {
  using S = typename Math::S;

 public:
  FP4_DEVICE Consumer(const Parameters& in, const Task& first, SharedMemory<S> shared)
      : in_(in), ring_(shared, 1), math_(math_for(first)) {}

  // Each width has its own main loop and epilogue. If they shared their accumulators, ptxas would
  // serialise the wgmmas.
  template <int kIndex = 0>
  FP4_DEVICE void multiply_tile(const Task& task, const PendingTask& next) {
    constexpr int kWidth = kExpertsWidths[kIndex];
    constexpr int kFewestTokens = kIndex == 0 ? 0 : kExpertsWidths[std::max(kIndex - 1, 0)];
    if constexpr (kWidth < S::kTokens) {
      if (task.tokens.rows > kWidth) return multiply_tile<kIndex + 1>(task, next);
    }
    const Product& p = in_.projection.p;
    const int row = task.first_row + S::own_row();
    const bool is_own = row >= task.first_own_row && row < int(p.n);
    PairTerms terms;
    terms.load(in_.projection, task.tokens.expert, row, is_own);
    float sums[kWidth / 8][4] = {};
    math_.accumulate(task.work(in_), ring_, sums);
    TokenFactors<kWidth> factors;  // the main loop has no registers for them
    if (kIsLossy<Math>) factors.load(p, task.tokens);
    math_ = math_for(next.get(in_));
    if (kIsLossy<Math>) factors.apply(sums);

    if (!is_own) return;
    const int first_token = threadIdx.x % 4 * 2, left = task.tokens.rows - first_token;
    const uint32_t stride = 2 * p.out.row_stride;
    const uint8_t* first =
        row_address(result_column(p, row), task.tokens.first_row + first_token, stride);
    activate_and_store<kDtype>(in_.projection, terms, Math::kCorrection, sums,
                               [&](int token, bool& present) {
                                 present = token < kFewestTokens || token < left;
                                 return const_cast<uint8_t*>(row_address(first, token, stride));
                               });
  }

 private:
  FP4_DEVICE Math math_for(const Task& task) const {
    if constexpr (kIsLossy<Math>) {
      return {in_.projection.p, in_.math, task.work(in_)};
    } else {
      return {in_.projection.p, in_.math.steps, task.work(in_)};
    }
  }

  const Parameters& in_;
  RingReader<S> ring_;
  Math math_;
};

template <class Math, Dtype kDtype>
FP4_DEVICE void consume(const Parameters& in, SharedMemory<typename Math::S> shared) {
  const uint32_t tasks = count_tasks(in);
  if (blockIdx.x >= tasks) return;
  PendingTask task(in, blockIdx.x, tasks);
  Consumer<Math, kDtype> consumer(in, task.get(in), shared);
#pragma unroll 1
  do {
    const PendingTask next = task.next(in);
    consumer.multiply_tile(task.get(in), next);
    task = next;
  } while (task.exists());
}

template <class Math, Dtype kDtype, class S = typename Math::S>
__global__ void __launch_bounds__(S::kThreads, 1)
    experts_kernel(const __grid_constant__ Parameters in) {
  const SharedMemory<S> shared;
  const int warp = warp_uniform(threadIdx.x / kWarpSize),
            producer = warp - S::kConsumers / kWarpSize;
  if (producer == 0) in.w.prefetch_map();
  init_barriers<S>(shared, warp, 1, kIsLossy<Math> ? 1 : 1 + kWarpSize);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (producer >= 0) {
    give_up_registers<S::kProducerRegisters>();
    produce(in, shared, producer);
  } else {
    take_registers<S::kConsumerRegisters>();
    consume<Math, kDtype>(in, shared);
  }
}

template <class Math, Dtype kDtype, class S = typename Math::S>
void launch_projection(const Projection& projection, const uint8_t* tops, const Queue& queue) {
  const Product& p = projection.p;
  const Parameters in = {
      make_box_source(p.w, weight_extent(p), kRows, S::kCodeBytes),
      kIsLossy<Math> ? make_box_source(p.x, {1, p.m, p.x.row_stride}, kBoxTokens, kTokenBoxBytes)
                     : BoxSource(),
      Divisor(ceil_div(p.n, kRows)),
      int(std::max<int64_t>(p.n - kRows, 0)),
      int(ceil_div(p.k, kWgmmaStageK)),
      {ScaleSteps(p), tops},
      projection};
  const Grid grid = {dim3(queue.card.sm_count), S::kThreads, sizeof(typename S::Shared)};
  launch<experts_kernel<Math, kDtype>>(queue, grid, in);
}

}  // namespace
}  // namespace sm90

void launch_experts_wgmma(const Projection& projection, const Queue& queue) {
  using namespace sm90;
  with_operand_types(projection.p, [&](auto format, auto type) {
    using Math = UnpackingMath<format(), type(), ExactShape, MemoryOrderCodes>;
    launch_projection<Math, type()>(projection, nullptr, queue);
  });
}

void launch_experts_lossy(Projection projection, void* scratch, const Queue& queue) {
  using namespace sm90;
  const Routing& routing = projection.routing;
  const RowMap map = {routing.sorted.row_of_assignment,
                      projection.is_first() ? int(routing.top_k.value) : 0};
  projection.p.grouped = true, projection.p.m = routing.count;
  const Fp8Operands ready = launch_fp8_pass(projection.p, map, scratch, queue);
  projection.p = ready.p;
  with_format(ready.p.format, [&](auto format) {
    launch_projection<LossyMath<format(), LossyShape>, Dtype::bfloat16>(projection, ready.tops,
                                                                        queue);
  });
}

}  // namespace fp4::cuda
