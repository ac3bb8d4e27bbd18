// The shape of a wgmma block, and its ring: the circular buffer of pipeline stages in shared
// memory.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/sm90/async.cuh"

namespace fp4::cuda::sm90 {

constexpr int kGroupThreads = 4 * kWarpSize;
constexpr int kGroupRows = 64;
constexpr int kTokenBoxBytes = 128;

// A stage covers 128 of k. Its tokens are swizzled for wgmma, and its codes are as the checkpoint
// stores them.
template <Kernel kKernel, int kRows, int kTokens>
struct Stage {
  uint8_t tokens[uses_fp8_cores(kKernel) ? 1 : 2][kTokens][kTokenBoxBytes];
  uint8_t codes[kRows][kKernel == Kernel::wgmma_w8 ? kWgmmaStageK : kWgmmaStageK / 2];
};

struct StageBarriers {
  Barrier full, empty;
};

template <Kernel kKernel, int kTileRows, int kTileTokens, bool kIsGrouped = false>
struct Shape {
  static constexpr int kRows = kTileRows, kTokens = kTileTokens;
  static constexpr int kFragments = kTokens / 8;
  static constexpr bool kGrouped = kIsGrouped;
  // A strip is a quarter of a grouped tile's tokens. A group's last tile copies and multiplies only
  // one or two strips, if those hold all its tokens.
  static constexpr int kStrips = kGrouped ? 4 : 1, kStripTokens = kTokens / kStrips;
  static constexpr int kMaxSplit = wgmma_max_split({kRows, kTokens});
  // A team is a set of consumer warpgroups that covers the tile's rows, with 64 rows for each
  // warpgroup. A block's teams split k, taking stages in turn.
  static constexpr int kTeamThreads = kRows / kGroupRows * kGroupThreads;
  static constexpr int kTeams = wgmma_teams({kRows, kTokens});
  static constexpr int kGroups = kTeams * kRows / kGroupRows;
  static constexpr int kConsumers = kGroups * kGroupThreads;
  static constexpr int kThreads = kConsumers + kGroupThreads;

  static constexpr bool kTakesParts = kKernel == Kernel::wgmma;
  static constexpr bool kScalesTokens = uses_fp8_cores(kKernel) || (kTakesParts && !kGrouped);
  // Otherwise lane t of a quad reads only piece t of its rows.
  static constexpr bool kReadsAllPieces =
      kKernel == Kernel::wgmma_direct || kKernel == Kernel::wgmma_w8;

  // If k ends in the first half of its last stage, the other half's tokens are neither copied nor
  // multiplied. That matters when k is short and there are many tiles.
  static constexpr bool kHalvesLastStage =
      kKernel == Kernel::wgmma_direct && kTeams == 1 && !kGrouped;

  using Stage = sm90::Stage<kKernel, kRows, kTokens>;
  static constexpr int kTokenBoxes = std::extent_v<decltype(Stage::tokens)>;
  static constexpr int kTokenBoxSize = sizeof(Stage::tokens[0]);
  static constexpr int kCodeBytes = sizeof(Stage::codes[0]);  // of a row
  static constexpr int kCodesOffset = offsetof(Stage, codes);
  static constexpr int kStageBytes = round_up(sizeof(Stage), kSwizzleAlignment);
  // The scales pass through L1, which gets what shared memory leaves. That is 60 KB, or 28 KB if
  // there would be few stages otherwise.
  static constexpr int kFewStages = uses_fp8_cores(kKernel) ? 5 : 4;
  static constexpr int kRoom = (kFewStages * kStageBytes <= 194 * 1024 ? 194 : 226) * 1024;
  static constexpr int kStages = std::min(kRoom / kStageBytes, 12) / kTeams * kTeams;
  static_assert(kStages >= 2 * kTeams);

  struct Shared {
    union {
      Stage stage;
      uint8_t padded[kStageBytes];
    } ring[kStages];
    StageBarriers barriers[kStages];
    Barrier inboxes[kConsumers / kWarpSize];  // for the split-K reduction
  };

  // The producer's warpgroup hands most of its registers to the consumers.
  static constexpr int kProducerRegisters = kKernel == Kernel::wgmma_fp8 ? 24 : 32;
  // Its accumulators, and the totals of its chains, leave the main loop no register to spare.
  static constexpr bool kFillsRegisters =
      kKernel == Kernel::wgmma_lossy && kTokens == 256 && !kGrouped;
  static constexpr int kLaunchRegisters = 65536 / kThreads / 8 * 8;
  static constexpr int kConsumerRegisters =
      std::min((kLaunchRegisters * (kGroups + 1) - kProducerRegisters) / kGroups / 8 * 8, 240);

  static FP4_DEVICE bool is_half_stage(int stage, int k) {
    return kHalvesLastStage && stage * kWgmmaStageK + kWgmmaStageK / 2 >= k;
  }

  static FP4_DEVICE int team() {
    return kTeams == 1 ? 0 : warp_uniform(threadIdx.x / kTeamThreads);
  }

  // The first of the two neighbouring rows of the tile that a consumer lane unpacks.
  static FP4_DEVICE uint32_t own_row() {
    return threadIdx.x % kTeamThreads / kWarpSize * 16 + threadIdx.x % kWarpSize / 4 * 2;
  }
};

// Where the parts of `S::Shared` lie, as the 32-bit addresses that PTX takes.
template <class S>
class SharedMemory {
 public:
  FP4_DEVICE uint32_t stage(int slot) const { return base_ + slot * S::kStageBytes; }
  FP4_DEVICE uint32_t full(int slot) const {
    return base_ + offsetof(typename S::Shared, barriers) + sizeof(StageBarriers) * slot;
  }
  FP4_DEVICE uint32_t empty(int slot) const { return full(slot) + offsetof(StageBarriers, empty); }
  FP4_DEVICE uint32_t inbox(int warp) const {
    return base_ + offsetof(typename S::Shared, inboxes) + sizeof(Barrier) * warp;
  }

 private:
  uint32_t base_ = dynamic_shared_memory();
};

// `codes` is the first piece of a lane's first row. The 64-byte swizzle shuffles a row's pieces.
FP4_DEVICE uint4 load_codes(uint32_t codes, int row, int piece) {
  return load_shared((codes ^ 16 * piece) + row * (kWgmmaStageK / 2));
}

// A lane's piece of both its rows, for kernels that unpack it word by word during a stage.
class OwnPieces {
 public:
  FP4_DEVICE void load(uint32_t codes) {
    rows_[0] = load_codes(codes, 0, 0), rows_[1] = load_codes(codes, 1, 0);
  }
  FP4_DEVICE uint32_t word(int row, int index) const { return (&rows_[row].x)[index]; }

 private:
  uint4 rows_[2];
};

// A stage is empty once all `sharers` blocks have read it, since they multicast tokens into each
// other's rings. One warp would initialise the barriers slowly, one by one, so all warps help.
template <class S>
FP4_DEVICE void init_barriers(SharedMemory<S> shared, int warp, int sharers, int producers = 1) {
  constexpr int kConsumerWarps = S::kConsumers / kWarpSize;
  static_assert(S::kStages <= S::kThreads / kWarpSize);
  if (!is_elected()) return;
  if (warp < S::kStages) {
    init_barrier(shared.full(warp), producers);
    init_barrier(shared.empty(warp), sharers * kConsumerWarps / S::kTeams);
  }
  if (warp < kConsumerWarps) init_barrier(shared.inbox(warp), 1);
  publish_barriers();
}

// A position among one team's stages.
template <class S>
class RingCursor {
 protected:
  FP4_DEVICE RingCursor(SharedMemory<S> shared, int team) : shared_(shared), slot_(team) {}

  FP4_DEVICE uint32_t full(int slot) const { return shared_.full(slot); }
  FP4_DEVICE uint32_t empty(int slot) const { return shared_.empty(slot); }
  FP4_DEVICE uint32_t advance() {
    const uint32_t stage = shared_.stage(slot_);
    if ((slot_ += S::kTeams) >= S::kStages) slot_ -= S::kStages, parity_ ^= 1;
    return stage;
  }

  SharedMemory<S> shared_;
  int slot_;
  uint32_t parity_ = 0;
};

template <class S>
class RingWriter : RingCursor<S> {
 public:
  FP4_DEVICE RingWriter(SharedMemory<S> shared, int team) : RingCursor<S>(shared, team) {}

  // Returns the next stage, to be filled with `boxes` boxes of `tokens` tokens, and the barrier for
  // its copies. It first waits until the stage `in_flight` slots earlier has arrived.
  FP4_DEVICE uint32_t claim(int tokens, int boxes, int in_flight, uint32_t& barrier) {
    if (in_flight < S::kStages) {
      const int earlier = this->slot_ - in_flight;
      wait_for_phase(this->full(earlier < 0 ? earlier + S::kStages : earlier),
                     this->parity_ ^ (earlier < 0));
    }
    wait_for_phase(this->empty(this->slot_), this->parity_ ^ 1);
    const int missing = (S::kTokens * S::kTokenBoxes - tokens * boxes) * kTokenBoxBytes;
    barrier = this->full(this->slot_);
    if (is_elected()) arrive_expecting(barrier, sizeof(typename S::Stage) - missing);
    return this->advance();
  }
};

template <class S>
class RingReader : RingCursor<S> {
 public:
  FP4_DEVICE RingReader(SharedMemory<S> shared, int sharers)
      : RingCursor<S>(shared, S::team()),
        own_codes(materialize(
            S::kCodesOffset + S::own_row() * S::kCodeBytes +
            (swizzle_of(S::own_row()) ^ (S::kReadsAllPieces ? 0 : threadIdx.x % 4)) * 16)),
        releases_(threadIdx.x % kWarpSize < sharers),
        first_empty_(sharers == 1 ? this->empty(0)
                                  : address_in_block(this->empty(0), threadIdx.x % 2)) {}

  // Returns the next stage, once it is full, and a ticket to release it with.
  FP4_DEVICE uint32_t acquire(uint32_t& ticket) {
    wait_for_phase(this->full(this->slot_), this->parity_);
    ticket = first_empty_ + sizeof(StageBarriers) * this->slot_;
    return this->advance();
  }

  FP4_DEVICE void release(uint32_t ticket, bool condition) const {
    arrive_if(releases_ && condition, ticket);
  }

  uint32_t own_codes;  // where this lane's first piece lies in a stage

 private:
  static FP4_DEVICE uint32_t swizzle_of(uint32_t row) {
    return S::kCodeBytes == 64 ? row / 2 % 4 : row % 8;
  }

  bool releases_;  // one lane of the warp for each block
  uint32_t first_empty_;
};

}  // namespace fp4::cuda::sm90
