// Hopper's warp-specialised GEMM for a few 16-bit tokens.
//
// Shapes: up to 16 tokens at a time, dense or grouped.
// Layout: the ring is a circular buffer of pipeline stages in shared memory, here called slots. A
//   slot holds 16 weight rows and their scales over a span of up to 4096 of k. The tokens come
//   through the ring too, four to a slot, ahead of the rows that they are multiplied with.
// Work split: each block is persistent, and takes an equal share of the tiles (runs.cuh). One
//   producer warp fills the slots. The consumer warps split k: each keeps 256 of k of all tokens in
//   registers, and writes its partial sums over the codes that it has just read. A finisher warp
//   then adds those up, frees the slot and runs the epilogue.
// Limit: memory bandwidth, which is highest when whole rows are read in order.
#include <cstddef>

#include "cuda/common/activations.cuh"
#include "cuda/common/epilogue.cuh"
#include "cuda/kernels.cuh"
#include "cuda/sm90/async.cuh"
#include "cuda/sm90/runs.cuh"

namespace fp4::cuda {
namespace sm90 {
namespace {

constexpr int kRows = kSkinnyTile.rows;
constexpr int kFinishers = 3;
constexpr int kThreads = (kSkinnyWarps + 1 + kFinishers) * kWarpSize;
constexpr int kWarpBytes = kSkinnyWarpK / 2;    // of a row
constexpr int kPieceStride = 4 * kPiece;        // between the two of a lane
constexpr int kFragmentBytes = 16 * kWarpSize;  // 16 rows by 8 tokens

constexpr int kMostSlots = kThreads / kWarpSize;

struct SlotBarriers {
  Barrier full, used, empty;
};

// The start of shared memory. The ring follows, and the size of its slots depends on k.
struct Shared {
  SlotBarriers barriers[kMostSlots];
  // The sums of a run's tiles, while they wait for the next span of k.
  alignas(kSwizzleAlignment) uint8_t carried[kSkinnyCarriedTiles][2][kFragmentBytes];
};

constexpr int kRingOffset = sizeof(Shared);
constexpr int kRingBytes = kMostSharedBytes - kRingOffset;

struct Parameters {
  BoxSource w;
  Runs runs;
  Divisor k_warps, teams, slots;
  int code_pitch, scale_pitch, token_pitch, slot_bytes;
  int tiles_in_flight;
  uintptr_t scales_end;
  Product p;
};

// The slot that a block's n-th load goes to. Every lane arrives on the barriers for itself, since
// racecheck cannot follow one lane that arrives for its whole warp.
struct Slot {
  uint32_t index, parity, data, full, used, empty;

  FP4_DEVICE Slot(const Parameters& in, uint32_t shared, uint32_t n)
      : index(in.slots.peel(n)),
        parity(n % 2),
        data(shared + kRingOffset + index * in.slot_bytes),
        full(shared + sizeof(SlotBarriers) * index),
        used(full + offsetof(SlotBarriers, used)),
        empty(full + offsetof(SlotBarriers, empty)) {}

  // A warp's sums take the place of its codes in eight rows.
  FP4_DEVICE uint32_t sums(const Parameters& in, int k_warp, int token_tile) const {
    return data + (4 * token_tile + lane() / 8) * in.code_pitch + k_warp * kWarpBytes +
           lane() % 8 * 16;
  }
};

// Rows of scales have any alignment. They are copied from the multiple of 16 bytes before them.
template <Format kFormat>
FP4_DEVICE uintptr_t scale_address(const Product& p, const Run& run, int row) {
  return reinterpret_cast<uintptr_t>(p.w.scales.data) + run.group.slice * p.w.scales.slice_stride +
         p.stored_row(row) * p.w.scales.row_stride + uint32_t(run.first_k) / block_size(kFormat);
}

// For the producer's lanes, two to each row of a tile.
template <Format kFormat>
FP4_DEVICE uintptr_t lane_scales(const Product& p, const Run& run, int first_row) {
  return scale_address<kFormat>(p, run, min(first_row + lane() / 2, int(p.n) - 1));
}

template <Format kFormat>
FP4_DEVICE void prefetch_tile(const Parameters& in, const Run& run, int first_row, int k) {
  if (is_elected()) in.w.prefetch(run.group.slice, first_row, run.first_k / 2);
  const uintptr_t scales = lane_scales<kFormat>(in.p, run, first_row);
#pragma unroll 1
  for (int byte = lane() % 2 * 32; byte < k / block_size(kFormat); byte += 64)
    prefetch_to_l2(reinterpret_cast<const void*>(scales + byte));
}

// What lies past the end of k becomes zeros.
template <Format kFormat>
FP4_DEVICE void copy_scales(const Parameters& in, const Slot& slot, uintptr_t row, int k,
                            uint64_t policy) {
  const int end = row % 16 + k / block_size(kFormat);
  const uint32_t to = slot.data + kRows * in.code_pitch + lane() / 2 * in.scale_pitch;
#pragma unroll 1
  for (int byte = lane() % 2 * 16; byte < in.scale_pitch; byte += 32) {
    const uintptr_t from = row / 16 * 16 + (byte < end ? byte : 0);
    const int bytes = min(max(end - byte, 0), 16);
    if (from + 16 <= in.scales_end) {
      copy_chunk(to + byte, from, bytes, policy);
    } else {
      copy_chunk_slowly(to + byte, from, bytes);
    }
  }
}

template <Format kFormat>
FP4_DEVICE void produce(const Parameters& in, const Run& run, uint32_t shared) {
  const Product& p = in.p;
  const int k = min(in.runs.span, int(p.k) - run.first_k);
  if (run.first_load == 0) {
    prefetch_tile<kFormat>(in, run, run.first_row, k);  // just one: the tokens queue behind it
    wait_for_previous_kernel();
  }
  const auto claim = [&](uint32_t load) {
    const Slot slot(in, shared, load);
    wait_for_phase(slot.empty, slot.parity ^ 1);
    return slot;
  };
  const auto report_filled = [](const Slot& slot, int bulk_bytes) {
    arrive_after_chunks(slot.full);
    __syncwarp();
    if (is_elected()) arrive_expecting(slot.full, bulk_bytes);
  };

  // Blocks that all load the same tokens at once queue at a few of L2's slices. Starting at
  // different tokens avoids that but delays the first mma, so it pays only in a long run.
  constexpr int kMostLoads = kSkinnyTile.tokens / kSkinnySlotTokens;
  const int turn = run.tiles > 4 ? blockIdx.x : 0;
#pragma unroll 1
  for (int j = 0; j < kMostLoads; ++j) {
    const int load = (j + turn) % kMostLoads, first = load * kSkinnySlotTokens,
              left = run.tokens - first;
    if (left <= 0) continue;
    const Slot slot = claim(run.first_load + load);
    const uint8_t* token = p.x.row(run.group.slice, run.first_token + first) + 2 * run.first_k;
#pragma unroll
    for (int i = 0; i < kSkinnySlotTokens; ++i, token += p.x.row_stride)
      if (i < left && is_elected())
        copy_bytes(slot.data + i * in.token_pitch, slot.full, token, 2 * k);
    report_filled(slot, min(left, kSkinnySlotTokens) * 2 * k);
  }

  // A group with more tokens reads its weight again.
  const uint64_t policy = cache_policy(run.group.end - run.group.begin <= kSkinnyTile.tokens);
#pragma unroll 1
  for (int i = 0, row = run.first_row; i < run.tiles; ++i, row += kRows) {
    const uintptr_t scales = lane_scales<kFormat>(p, run, row);
    const uint32_t load = run.first_load + run.token_loads + i;
    if (i >= in.tiles_in_flight) {
      const Slot earlier(in, shared, load - in.tiles_in_flight);
      wait_for_phase(earlier.full, earlier.parity);
    }
    const Slot slot = claim(load);
    if (is_elected())
      in.w.copy(slot.data, slot.full, run.group.slice, row, run.first_k / 2, policy);
    copy_scales<kFormat>(in, slot, scales, k, policy);
    report_filled(slot, kRows * in.code_pitch);
  }
}

// A lane's two pieces of token `8 * j + quad`. `k` counts from the start of the span.
template <int kTokenTiles>
FP4_DEVICE void read_tokens(const Parameters& in, const Run& run, uint32_t shared, int k,
                            Pair (&x)[2][kTokenTiles][kPiece / 2]) {
  const auto await = [&](const Slot& slot) {
    // A team that skipped the slot's last load must not mistake its phase.
    if (in.teams.value > 1) wait_for_phase(slot.empty, slot.parity ^ 1);
    wait_for_phase(slot.full, slot.parity);
  };
  const int quad = lane() / 4;
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
    const Slot low(in, shared, run.first_load + 2 * j);
    const Slot high(in, shared, run.first_load + 2 * j + 1);
    const bool has_high = run.tokens > 8 * j + kSkinnySlotTokens;
    await(low);
    if (has_high) await(high);
    const uint32_t token =
        (quad < kSkinnySlotTokens ? low : high).data + quad % kSkinnySlotTokens * in.token_pitch;
#pragma unroll
    for (int piece = 0, at = k; piece < 2; ++piece, at += kPieceStride) {
      const bool present = 8 * j + quad < run.tokens && run.first_k + at < in.p.k;
      const auto load_chunk = [&](int byte) {
        return present ? load_shared(token + 2 * at + byte) : uint4{};
      };
      to_word_order(load_staggered(load_chunk), 0, x[piece][j]);
    }
    arrive(low.used);
    if (has_high) arrive(high.used);
  }
}

template <Format kFormat, Dtype kType, int kTokenTiles>
FP4_DEVICE void consume(const Parameters& in, const Run& run, uint32_t shared, int team,
                        int k_warp) {
  constexpr int kBlock = block_size(kFormat);
  const Product& p = in.p;
  const int teams = in.teams.value, own_row = lane() / 4 * 2;
  const int k = k_warp * kSkinnyWarpK + lane() % 4 * kPiece;
  Pair x[2][kTokenTiles][kPiece / 2];
  read_tokens(in, run, shared, k, x);

  // If k needs only some of the consumer warps, they form several teams that each cover k. A slot
  // always goes to the same team.
  int tile = in.teams.remainder(team + (run.first_load + run.token_loads) * (teams - 1));
  const uint32_t own_codes = materialize(own_row * in.code_pitch + k / 2);
  const uint32_t own_scales =
      materialize(kRows * in.code_pitch + own_row * in.scale_pitch + k / kBlock);
  // Of these three only the last four bits matter.
  const uint32_t next_row = p.stored_row(1) * p.w.scales.row_stride;
  const uint32_t next_tile = p.stored_row(kRows * teams) * p.w.scales.row_stride;
  uint32_t skew = scale_address<kFormat>(p, run, run.first_row + tile * kRows + own_row);
#pragma unroll 1
  for (; tile < run.tiles; tile += teams, skew += next_tile) {
    const Slot slot(in, shared, run.first_load + run.token_loads + tile);
    float sums[kTokenTiles][4] = {};
    wait_for_phase(slot.full, slot.parity);
#pragma unroll
    for (int piece = 0, at = 0; piece < 2; ++piece, at += kPieceStride) {
      PackedPiece w[2];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const uint4 v = load_shared(slot.data + own_codes + row * in.code_pitch + at / 2);
        const uint32_t scales = own_scales + row * in.scale_pitch + (skew + row * next_row) % 16;
        w[row] = {{v.x, v.y, v.z, v.w},
                  load_shared_bytes<kPiece / kBlock>(slot.data + scales + at / kBlock)};
      }
      multiply_piece<kFormat, kType>(w, x[piece], sums);
    }
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kTokenTiles; ++j) store_shared(slot.sums(in, k_warp, j), sums[j]);
    // The barrier expects every team, so the team that used the slot arrives for all of them.
#pragma unroll 1
    for (int i = 0; i < teams; ++i) arrive(slot.used);
  }
}

template <Format kFormat>
FP4_DEVICE void finish(const Parameters& in, const Run& run, uint32_t shared, int finisher) {
  const Product& p = in.p;
  const bool is_last_span = run.first_k + in.runs.span >= p.k;
  wait_for_previous_kernel();
#pragma unroll 1
  for (int i = -run.token_loads; i < run.tiles; ++i) {
    const Slot slot(in, shared, run.first_load + run.token_loads + i);
    if (slot.index % kFinishers != finisher) continue;
    if (i < 0) {  // tokens
      wait_for_phase(slot.used, slot.parity);
      arrive(slot.empty);
      continue;
    }
    const FragmentStore<false> store(p, run.group, run.first_row + i * kRows + lane() / 4 * 2,
                                     kSumCorrection<kFormat>);
    const uint32_t carried =
        shared + offsetof(Shared, carried) + 2 * i * kFragmentBytes + 16 * lane();
    float total[2][4] = {};
    if (run.first_k > 0)
      add_shared(total[0], carried), add_shared(total[1], carried + kFragmentBytes);
    wait_for_phase(slot.used, slot.parity);
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      if (8 * j >= run.tokens) break;
#pragma unroll 4
      for (int k_warp = 0; k_warp < in.k_warps.value; ++k_warp)
        add_shared(total[j], slot.sums(in, k_warp, j));
    }
    fence_before_copies();
    arrive(slot.empty);
    if (is_last_span) {
      store(run.first_token + lane() % 4 * 2, total);
    } else {
      store_shared(carried, total[0]), store_shared(carried + kFragmentBytes, total[1]);
    }
  }
  // A tile's next span may go to another finisher.
  if (in.runs.span < p.k) sync_threads<kFinishers * kWarpSize>();
}

template <Format kFormat, Dtype kType, bool kGrouped>
__global__ void __launch_bounds__(kThreads, 1)
    skinny_kernel(const __grid_constant__ Parameters in) {
  const uint32_t shared = dynamic_shared_memory();
  const int warp = warp_uniform(threadIdx.x / kWarpSize);
  if (warp == kMostSlots - 1) in.w.prefetch_map();
  if (warp < in.slots.value && is_elected()) {
    const Slot slot(in, shared, warp);
    init_barrier(slot.full, 1 + kWarpSize);
    init_barrier(slot.used, in.k_warps.value * in.teams.value * kWarpSize);
    init_barrier(slot.empty, kWarpSize);
    publish_barriers();
  }
  __syncthreads();
  if (kGrouped) wait_for_previous_kernel();
  const auto for_each_run = [&](auto body) { in.runs.for_each<kGrouped>(in.p, body); };

  if (warp < kSkinnyWarps) {
    take_registers<104>();
    uint32_t team = warp;
    const int k_warp = in.k_warps.peel(team);
    if (team < in.teams.value)
      for_each_run([&](const Run& run) {
        if (run.tokens <= 8) return consume<kFormat, kType, 1>(in, run, shared, team, k_warp);
        consume<kFormat, kType, 2>(in, run, shared, team, k_warp);
      });
    if (kGrouped) {
      constexpr int kConsumers = kSkinnyWarps * kWarpSize;
      TokenTiles(in.p, 0).zero_rest(blockIdx.x * kConsumers + threadIdx.x, gridDim.x * kConsumers);
    }
  } else {
    give_up_registers<64>();
    if (warp == kSkinnyWarps) {
      for_each_run([&](const Run& run) { produce<kFormat>(in, run, shared); });
      let_next_kernel_start();
    } else {
      for_each_run(
          [&](const Run& run) { finish<kFormat>(in, run, shared, warp - kSkinnyWarps - 1); });
    }
  }
}

uintptr_t scales_end(const Product& p) {
  return reinterpret_cast<uintptr_t>(p.w.scales.row(p.slices - 1, p.n - 1) +
                                     p.k / block_size(p.format));
}

}  // namespace
}  // namespace sm90

void launch_skinny(const Product& p, const Plan& plan, const Queue& queue) {
  using namespace sm90;
  const Runs runs(p, plan);
  const int code_pitch = runs.span / 2;
  const int scale_pitch = round_up(runs.span / block_size(p.format), 16) + 16;
  const int slot_bytes = kRows * (code_pitch + scale_pitch), teams = skinny_teams(plan.k_split);
  const int slots = std::min({kRingBytes / slot_bytes, kMostSlots}) / teams * teams;
  const Parameters in = {make_box_source(p.w, weight_extent(p), kRows, code_pitch, false),
                         runs,
                         Divisor(plan.k_split),
                         Divisor(teams),
                         Divisor(slots),
                         code_pitch,
                         scale_pitch,
                         2 * runs.span,
                         slot_bytes,
                         std::min(ceil_div(kBytesInFlight, kRows * code_pitch), slots),
                         scales_end(p),
                         p};
  const Grid grid = {dim3(plan.blocks), kThreads, size_t(kRingOffset + slots * slot_bytes)};
  with_operand_types(p, [&](auto format, auto type) {
    with_constant<false, true>(p.grouped, [&](auto grouped) {
      launch<skinny_kernel<decltype(format)::value, decltype(type)::value, grouped()>>(queue, grid,
                                                                                       in);
    });
  });
}

}  // namespace fp4::cuda
