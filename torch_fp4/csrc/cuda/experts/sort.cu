// A counting sort by expert, in one launch.
//
// Shapes: tokens * top_k assignments, each of which is one of a token's choices of expert.
// Layout: it writes a SortedRouting, in which each expert's rows are contiguous. Their order within
//   an expert varies from call to call, but no result depends on it.
// Work split: every block counts all assignments for itself, so that none waits for another, and
//   then places its own 1024 of them. The first block also cuts the experts' rows into tiles.
// Limit: latency.
#include "cuda/experts/kernels.cuh"

namespace fp4::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kWidthStep = 16, kWidths = kExpertsWgmmaTile.tokens / kWidthStep + 1;

struct Shared {
  int rows[kMostExperts], first_row[kMostExperts];
  int earlier_rows[kMostExperts];  // those that the blocks before this one place
  int tiles_of_width[kWidths];
};

// Adds the assignments from `begin` to before `end` to their experts' counts.
FP4_DEVICE void count(const Routing& routing, int begin, int end, int* counts) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight * kThreads) {
    int experts[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int assignment = first + i * kThreads + threadIdx.x;
      experts[i] = routing.expert_of(assignment < end ? assignment : routing.count);
    }
#pragma unroll
    for (const int expert : experts)
      if (expert >= 0) atomicAdd(counts + expert, 1);
  }
}

// Runs in one warp, whose lanes take equal ranges of the experts.
FP4_DEVICE void find_first_rows(int experts, Shared& shared) {
  const int share = ceil_div(experts, kWarpSize), begin = lane() * share,
            end = min(begin + share, experts);
  int own = 0;
  for (int expert = begin; expert < end; ++expert)
    own += shared.rows[expert] += shared.earlier_rows[expert];
  int row = scan_lanes(own, [](int a, int b) { return a + b; }) - own;
  for (int expert = begin; expert < end; ++expert)
    shared.first_row[expert] = row, row += shared.rows[expert];
}

// An expert's tiles share its rows equally. Blocks take tiles in turn, so with the widest first
// they all get the same work, however skewed the routing is.
FP4_DEVICE void write_tiles(const Routing& routing, Shared& shared) {
  constexpr int kOwnExperts = kMostExperts / kThreads;
  int tiles[kOwnExperts], width[kOwnExperts], place[kOwnExperts];
#pragma unroll
  for (int i = 0, expert = threadIdx.x; i < kOwnExperts; ++i, expert += kThreads) {
    const int rows = expert < routing.experts ? shared.rows[expert] : 0;
    tiles[i] = rows ? ceil_div(rows, routing.tile_tokens) : 0;
    if (rows == 0) continue;
    width[i] = ceil_div(rows, tiles[i] * kWidthStep);
    place[i] = atomicAdd(shared.tiles_of_width + width[i], tiles[i]);
  }
  __syncthreads();
  const auto tiles_wider_than = [&](int own) {
    int sum = 0;
#pragma unroll
    for (int other = 1; other < kWidths; ++other)
      sum += other > own ? shared.tiles_of_width[other] : 0;
    return sum;
  };
  if (threadIdx.x == kThreads - 1) *routing.sorted.tile_count = tiles_wider_than(0);
#pragma unroll
  for (int i = 0, expert = threadIdx.x; i < kOwnExperts; ++i, expert += kThreads) {
    if (tiles[i] == 0) continue;
    auto* to =
        reinterpret_cast<int4*>(routing.sorted.tiles + tiles_wider_than(width[i]) + place[i]);
    const int share = shared.rows[expert] / tiles[i], longer = shared.rows[expert] % tiles[i];
#pragma unroll 1
    for (int j = 0; j < tiles[i]; ++j)
      to[j] = {expert, shared.first_row[expert] + j * share + min(j, longer), share + (j < longer)};
  }
}

__global__ void __launch_bounds__(kThreads) sort_kernel(const __grid_constant__ Routing routing) {
  __shared__ Shared shared;
  let_next_kernel_start();
  for (int expert = threadIdx.x; expert < routing.experts; expert += kThreads)
    shared.rows[expert] = shared.earlier_rows[expert] = 0;
  if (threadIdx.x < kWidths) shared.tiles_of_width[threadIdx.x] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  const int begin = blockIdx.x * kThreads, assignment = begin + threadIdx.x;
  const int expert = routing.expert_of(assignment);
  count(routing, 0, begin, shared.earlier_rows);
  // The block counts its own assignments first, so each atomic returns a rank among them.
  const int place = expert >= 0 ? atomicAdd(shared.rows + expert, 1) : 0;
  __syncthreads();
  count(routing, begin + kThreads, routing.count, shared.rows);
  __syncthreads();
  if (threadIdx.x < kWarpSize) find_first_rows(routing.experts, shared);
  __syncthreads();

  const int row = expert >= 0 ? shared.first_row[expert] + shared.earlier_rows[expert] + place : -1;
  if (assignment < routing.count) routing.sorted.row_of_assignment[assignment] = row;
  if (row >= 0) routing.sorted.token_of_row[row] = routing.top_k.quotient(assignment);
  if (blockIdx.x == 0) write_tiles(routing, shared);
}

}  // namespace

void launch_experts_sort(const Routing& routing, const Queue& queue) {
  launch<sort_kernel>(queue, {dim3(ceil_div(routing.count, kThreads)), kThreads}, routing);
}

}  // namespace fp4::cuda
