// One projection of a layer of experts, on Hopper's wgmma, with wgmma_direct's consumer loop.
//
// Shapes: bfloat16 x, with many tokens for each expert.
// Layout: TMA cannot gather, so it copies only the codes. The producer warps gather the tokens'
//   rows with cp.async, into the same swizzled layout that TMA would give.
// Work split: blocks are persistent, and take the sort's tiles in turn. A tile uses the narrowest
//   of kExpertsWidths that holds its tokens. Its loads are issued during the previous tile.
// Limit: the tensor cores, or the epilogue when k is short.
#include "cuda/experts/kernels.cuh"
#include "cuda/sm90/main_loop.cuh"
#include "cuda/sm90/memory_order.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

using S = Shape<Kernel::wgmma_direct, kExpertsWgmmaTile.rows, kExpertsWgmmaTile.tokens, true>;
static_assert(S::kStages == kGroupThreads / kWarpSize, "each producer warp fills one stage");

struct Parameters {
  BoxSource w;
  Divisor row_tiles;
  int last_first_row, stages;
  ScaleSteps scale_steps;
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

// Blocks that run at the same time share their tokens, which thus stay in L2. Each lane loads one
// field of the tile, so a task that is still being loaded takes a single register.
class PendingTask {
 public:
  FP4_DEVICE PendingTask(const Parameters& in, uint32_t index)
      : row_tile_(in.row_tiles.peel(index)),
        field_(load_from_l2(&in.projection.routing.sorted.tiles[index].expert + lane() % 3)) {}

  FP4_DEVICE Task get(const Parameters& in) const {
    const auto field = [&](int lane) { return __shfl_sync(kAllLanes, field_, lane); };
    const int row = row_tile_ * S::kRows;
    return {{field(0), field(1), field(2)}, row, min(row, in.last_first_row)};
  }

 private:
  int row_tile_, field_;
};

FP4_DEVICE uint32_t count_tasks(const Parameters& in) {
  return warp_uniform(load_from_l2(in.projection.routing.sorted.tile_count)) * in.row_tiles.value;
}

// Where k is short, the consumers would ask for a task's scales too late.
FP4_DEVICE void prefetch_first_scales(const Projection& in, const Task& task) {
  const auto& scales = in.p.w.scales;
  const uint8_t* first = scales.data + task.tokens.expert * scales.slice_stride;
#pragma unroll 1
  for (uint32_t row = task.first_row + lane(); row < min(task.first_row + S::kRows, int(in.p.n));
       row += kWarpSize)
    prefetch_to_l2(
        row_address(first, in.stored_row(row & ~1) + row % 2 * in.next_row, scales.row_stride));
}

// Eight lanes copy 128 bytes of a token, and the warp four tokens at a time.
class TokenCopier {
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
FP4_DEVICE void produce(const Parameters& in, SharedMemory<S> shared, int slot) {
  const uint32_t stage = shared.stage(slot), full = shared.full(slot);
  const uint32_t tasks = count_tasks(in);
  uint32_t parity = 1;
  int i = slot;
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < tasks; index += gridDim.x, i -= in.stages) {
    if (i >= in.stages) continue;
    const Task task = PendingTask(in, index).get(in);
    if (i == 0) prefetch_first_scales(in.projection, task);
    TokenCopier tokens;
    tokens.find_rows(in.projection, task.tokens);
#pragma unroll 1
    for (; i < in.stages; i += S::kStages, parity ^= 1) {
      wait_for_phase(shared.empty(slot), parity);
      if (is_elected()) {
        arrive_expecting(full, S::kRows * kCodeBoxBytes);
        in.w.copy(stage + S::kCodesOffset, full, task.tokens.expert, task.first_row,
                  i * kCodeBoxBytes);
      }
      tokens.copy(in.projection.p, task.tokens.rows, i, stage);
      wait_for_chunks();
      fence_before_copies();
      arrive(full);
    }
  }
}

template <Format kFormat>
class Consumer {
  using Math = Bfloat16Math<kFormat, S, MemoryOrderCodes>;

 public:
  FP4_DEVICE Consumer(const Parameters& in, const Task& first, SharedMemory<S> shared)
      : in_(in), ring_(shared, 1), math_(in.projection.p, in.scale_steps, first.work(in)) {}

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
    math_ = {p, in_.scale_steps, next.get(in_).work(in_)};

    if (!is_own) return;
    const int first_token = threadIdx.x % 4 * 2, left = task.tokens.rows - first_token;
    const uint32_t stride = 2 * p.out.row_stride;
    const uint8_t* first =
        row_address(result_column(p, row), task.tokens.first_row + first_token, stride);
    activate_and_store<Dtype::bfloat16>(
        in_.projection, terms, Math::kCorrection, sums, [&](int token, bool& present) {
          present = token < kFewestTokens || token < left;
          return const_cast<uint8_t*>(row_address(first, token, stride));
        });
  }

 private:
  const Parameters& in_;
  RingReader<S> ring_;
  Math math_;
};

template <Format kFormat>
FP4_DEVICE void consume(const Parameters& in, SharedMemory<S> shared) {
  const uint32_t tasks = count_tasks(in);
  if (blockIdx.x >= tasks) return;
  PendingTask task(in, blockIdx.x);
  Consumer<kFormat> consumer(in, task.get(in), shared);
#pragma unroll 1
  for (uint32_t index = blockIdx.x; index < tasks;) {
    const PendingTask next(in, min(index += gridDim.x, tasks - 1));
    consumer.multiply_tile(task.get(in), next);
    task = next;
  }
}

template <Format kFormat>
__global__ void __launch_bounds__(S::kThreads, 1)
    experts_kernel(const __grid_constant__ Parameters in) {
  const SharedMemory<S> shared;
  const int warp = warp_uniform(threadIdx.x / kWarpSize),
            producer = warp - S::kConsumers / kWarpSize;
  if (producer == 0) in.w.prefetch_map();
  init_barriers<S>(shared, warp, 1, 1 + kWarpSize);
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (producer >= 0) {
    give_up_registers<S::kProducerRegisters>();
    produce(in, shared, producer);
  } else {
    take_registers<S::kConsumerRegisters>();
    consume<kFormat>(in, shared);
  }
}

}  // namespace
}  // namespace sm90

void launch_experts_wgmma(const Projection& projection, const Queue& queue) {
  using namespace sm90;
  const Product& p = projection.p;
  const Parameters in = {make_box_source(p.w, weight_extent(p), S::kRows, kCodeBoxBytes),
                         Divisor(ceil_div(p.n, S::kRows)),
                         int(std::max<int64_t>(p.n - S::kRows, 0)),
                         int(ceil_div(p.k, kWgmmaStageK)),
                         ScaleSteps(p),
                         projection};
  const Grid grid = {dim3(queue.card.sm_count), S::kThreads, sizeof(S::Shared)};
  with_format(p.format, [&](auto format) { launch<experts_kernel<format()>>(queue, grid, in); });
}

}  // namespace fp4::cuda
