// Attention for one decoding step, fused with the RMS norm and rotary embedding of q and k and with
// the write to the KV cache.
//
// Shapes: one new token for each sequence. Heads have 64, 128 or 256 elements.
// Layout: the cache is [batch, kv_heads, slots, head_size], and a slot holds one token. Keys and
//   values go straight from global memory to mma fragments, in 16-byte loads. That permutes a
//   head's elements, which does not change a dot product, and the final store undoes it.
// Work split: a block serves up to 8 query heads that share a KV head, and reads the cache once for
//   them. Its warps take tiles of 16 slots in turn, each with its own online softmax. If that
//   leaves SMs idle, several blocks split the tiles, and a second kernel merges their results.
// Limit: latency on a short cache, and memory bandwidth on a long one.
#include <cuda_fp16.h>

#include <algorithm>

#include "cuda/common/ptx.cuh"
#include "cuda/sm80/attention.cuh"

namespace fp4::cuda {
namespace {

constexpr int kHeadsPerBlock = 8;
constexpr int kTileSlots = 16;
constexpr int kCacheLineBytes = 128;
constexpr float kLog2E = 1.44269504f;

// As many warps as can keep their results in 48 KB of shared memory.
constexpr int warps_for(int head_size) { return head_size > 128 ? 4 : 8; }

// One element of the result, over some of the slots. Scores are in base 2.
struct Softmax {
  float peak = -1e30f;  // finite, so that two empty ones merge without a NaN
  float total = 0;      // of 2^(score - peak)
  float sum = 0;        // of 2^(score - peak) * value

  template <int kCount>
  FP4_DEVICE void merge(const Softmax (&others)[kCount]) {
    float highest = peak;
#pragma unroll
    for (const Softmax& other : others) highest = fmaxf(highest, other.peak);
    const float decay = exp2f(peak - highest);
    peak = highest, total *= decay, sum *= decay;
#pragma unroll
    for (const Softmax& other : others) {
      const float weight = exp2f(other.peak - peak);
      total += weight * other.total, sum += weight * other.sum;
    }
  }
};

struct Parameters {
  Attention a;
  int splits;
  Softmax* parts;  // [batch, heads, splits, head_size], if there are several splits
};

// A sink is a slot whose value is zero.
template <class T>
FP4_DEVICE Softmax sink_of(const Attention& a, int head) {
  return a.sinks ? Softmax{kLog2E * float(static_cast<const T*>(a.sinks)[head]), 1, 0} : Softmax{};
}

template <class T>
FP4_DEVICE uint32_t round_pair(float low, float high) {
  const T pair[2] = {T(low), T(high)};
  uint32_t bits;
  memcpy(&bits, pair, sizeof(bits));
  return bits;
}

template <class T>
FP4_DEVICE void mma_in(float (&sums)[4], const uint32_t (&upper)[2], const uint32_t (&lower)[2],
                       const uint32_t (&column)[2]) {
  mma<std::is_same_v<T, __nv_bfloat16> ? Dtype::bfloat16 : Dtype::float16>(sums, upper, lower,
                                                                           column);
}

// A warp normalises one head if `norm` is given, rotates it if `rotation` is given, and rounds
// once.
template <class T, int kSize>
FP4_DEVICE void transform_head(const Attention& a, const T* from, const T* norm,
                               const float* rotation, T* to) {
  constexpr int kHalf = kSize / 2, kPairs = kHalf / kWarpSize;
  float low[kPairs], high[kPairs], cos[kPairs], sin[kPairs], squares = 0;
#pragma unroll
  for (int j = 0, i = lane(); j < kPairs; ++j, i += kWarpSize) {
    low[j] = from[i], high[j] = from[kHalf + i];
    if (rotation) cos[j] = rotation[i], sin[j] = rotation[kHalf + i];
    squares += low[j] * low[j] + high[j] * high[j];
    if (norm) low[j] *= a.norm_shift + float(norm[i]);
    if (norm) high[j] *= a.norm_shift + float(norm[kHalf + i]);
  }
  float factor = 1;
  if (norm) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2)
      squares += __shfl_xor_sync(kAllLanes, squares, distance);
    factor = rsqrtf(squares / kSize + a.eps);
  }
#pragma unroll
  for (int j = 0, i = lane(); j < kPairs; ++j, i += kWarpSize) {
    to[i] = rotation ? factor * (low[j] * cos[j] - high[j] * sin[j]) : low[j];
    to[kHalf + i] = rotation ? factor * (high[j] * cos[j] + low[j] * sin[j]) : high[j];
  }
}

// The slots that the new token sees, in the cache of one key head of one sequence.
template <class T, int kSize>
struct Span {
  T *keys, *values;
  const uint8_t* mask;
  int first, last;

  FP4_DEVICE Span(const Attention& a, int sequence, int kv_head) {
    const int64_t start = (int64_t(sequence) * a.kv_heads + kv_head) * a.capacity * kSize;
    keys = static_cast<T*>(a.keys) + start, values = static_cast<T*>(a.values) + start;
    mask = a.mask ? a.mask + int64_t(sequence) * a.capacity : nullptr;
    last = a.held + min(max(*a.step, 0), a.capacity - 1 - a.held);
    first = max(0, last + 1 - a.window);
  }

  FP4_DEVICE int64_t offset(int slot) const { return int64_t(min(slot, last)) * kSize; }

  FP4_DEVICE bool sees(int slot) const { return (!mask || mask[min(slot, last)]) && slot <= last; }

  FP4_DEVICE void prefetch(int tile) const {
    constexpr int kLine = kCacheLineBytes / sizeof(T);
    const int slot = tile + lane() / 2;
    const T* row = (lane() % 2 ? values : keys) + offset(slot);
#pragma unroll
    for (int i = 0; i < kSize; i += kLine) prefetch_to_l2_if(slot < last, row + i);
  }
};

// Of keys g and g + 8, lane 4g + t holds elements 8t to 8t + 7 of every 32. Of the four values
// whose scores the mma gives to that lane, it holds elements 8g to 8g + 7 of every 64.
template <class T, int kSize>
struct CacheTile {
  int start;
  uint4 keys[2][kSize / 32], values[4][kSize / 64];
  bool is_seen[4];

  FP4_DEVICE int key_slot(int i) const { return start + 8 * i + lane() / 4; }
  FP4_DEVICE int value_slot(int i) const { return start + 8 * (i / 2) + lane() % 4 * 2 + i % 2; }

  // Calls `visit` with each register, whether it is a value's, its slot and its first element.
  template <class Visit>
  FP4_DEVICE void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 2 * (kSize / 32); ++i)
      visit(keys[i % 2][i / 2], false, key_slot(i % 2), 32 * (i / 2) + lane() % 4 * 8);
#pragma unroll
    for (int i = 0; i < 4 * (kSize / 64); ++i)
      visit(values[i % 4][i / 4], true, value_slot(i % 4), 64 * (i / 4) + lane() / 4 * 8);
  }

  FP4_DEVICE void load(const Span<T, kSize>& span) {
    for_each([&](uint4& to, bool is_value, int slot, int element) {
      to = load_once((is_value ? span.values : span.keys) + span.offset(slot) + element);
    });
#pragma unroll
    for (int i = 0; i < 4; ++i) is_seen[i] = span.sees(value_slot(i));
  }

  // Later slots get the new token too: they may hold NaN, which a weight of zero would not hide.
  FP4_DEVICE void insert(int new_slot, const T (&key_and_value)[2][kSize]) {
    for_each([&](uint4& to, bool is_value, int slot, int element) {
      if (slot >= new_slot) to = *reinterpret_cast<const uint4*>(key_and_value[is_value] + element);
    });
  }
};

// A warp's softmax over its tiles. Lane 4g + t has the peak of head g and a quarter of its total,
// and the sums of heads 2t and 2t + 1 for elements 8g to 8g + 7 of every 64.
template <class T, int kSize>
struct WarpSoftmax {
  float peak = Softmax().peak, total = 0;
  float sums[kSize / 16][4] = {};

  // `query` is head g.
  FP4_DEVICE void add(const Attention& a, const CacheTile<T, kSize>& tile, const T* query) {
    // Heads by slots. The lower 8 rows of the mma are idle.
    float dots[2][4] = {};
#pragma unroll
    for (int c = 0; c < kSize / 32; ++c) {
      const uint4 q = *reinterpret_cast<const uint4*>(query + 32 * c + lane() % 4 * 8);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4& key = tile.keys[half][c];
        mma_in<T>(dots[half], {q.x, q.y}, {0, 0}, {key.x, key.y});
        mma_in<T>(dots[half], {q.z, q.w}, {0, 0}, {key.z, key.w});
      }
    }
    float scores[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float score = a.scale * dots[i / 2][i % 2];
      if (a.softcap) score = a.softcap * tanhf(__fdividef(score, a.softcap));
      scores[i] = tile.is_seen[i] ? kLog2E * score : -INFINITY;
    }
    uint32_t weights[2];
    weigh(scores, weights);

    // Elements by heads. An even element is an upper row, and the odd one after it the lower.
#pragma unroll
    for (int i = 0; i < kSize / 16; ++i) {
      const auto word = [&](int slot) { return (&tile.values[slot][i / 4].x)[i % 4]; };
      const auto pair = [&](int slot, uint32_t bytes) {
        return __byte_perm(word(slot), word(slot + 1), bytes);
      };
      mma_in<T>(sums[i], {pair(0, 0x5410), pair(2, 0x5410)}, {pair(0, 0x7632), pair(2, 0x7632)},
                weights);
    }
  }

  // Updates the running maximum with these scores, and computes their weights relative to it.
  FP4_DEVICE void weigh(const float (&scores)[4], uint32_t (&weights)[2]) {
    float higher = fmaxf(fmaxf(peak, scores[0]), fmaxf(fmaxf(scores[1], scores[2]), scores[3]));
    higher = fmaxf(higher, __shfl_xor_sync(kAllLanes, higher, 1));
    higher = fmaxf(higher, __shfl_xor_sync(kAllLanes, higher, 2));
    const float decay = exp2f(peak - higher);
    peak = higher, total *= decay;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float even = exp2f(scores[2 * i] - peak), odd = exp2f(scores[2 * i + 1] - peak);
      total += even + odd;
      weights[i] = round_pair<T>(even, odd);
      const float heads_decay = __shfl_sync(kAllLanes, decay, 4 * (2 * (lane() % 4) + i));
#pragma unroll
      for (float (&four)[4] : sums) four[i] *= heads_decay, four[i + 2] *= heads_decay;
    }
  }
};

// Rows are padded against bank conflicts.
template <class T, int kSize>
struct Shared {
  struct Result {
    alignas(16) float sums[kSize];
    float peak, total;
  };
  alignas(16) T queries[kHeadsPerBlock][kSize + 32];
  alignas(16) T key_and_value[2][kSize];
  Result results[warps_for(kSize)][kHeadsPerBlock];

  FP4_DEVICE void store(int warp, int heads, const WarpSoftmax<T, kSize>& softmax) {
    const int g = lane() / 4, t = lane() % 4;
    float total = softmax.total + __shfl_xor_sync(kAllLanes, softmax.total, 1);
    total += __shfl_xor_sync(kAllLanes, total, 2);
    if (t == 0) results[warp][g].peak = softmax.peak, results[warp][g].total = total;
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      if (2 * t + odd >= heads) break;
#pragma unroll
      for (int i = 0; i < kSize / 16; i += 2) {
        const float *x = softmax.sums[i] + odd, *y = softmax.sums[i + 1] + odd;
        float* to = results[warp][2 * t + odd].sums + 64 * (i / 4) + 8 * g + 2 * (i % 4);
        *reinterpret_cast<float4*>(to) = {x[0], x[2], y[0], y[2]};
      }
    }
  }
};

// The grid is sequences by groups of heads by splits.
template <class T, int kSize>
__global__ void __launch_bounds__(kWarpSize* warps_for(kSize), 2)
    attention_kernel(const __grid_constant__ Parameters in) {
  constexpr int kWarps = warps_for(kSize), kRoundSlots = kWarps * kTileSlots;
  __shared__ Shared<T, kSize> shared;
  const Attention& a = in.a;
  const int sequence = blockIdx.x, split = blockIdx.z, warp = warp_uniform(threadIdx.x / kWarpSize);
  const int group = a.heads / a.kv_heads, kv_head = blockIdx.y % a.kv_heads;
  const int skipped = blockIdx.y / a.kv_heads * kHeadsPerBlock;
  const int first_head = kv_head * group + skipped, heads = min(group - skipped, kHeadsPerBlock);
  const int stride = in.splits * kRoundSlots;

  // Earlier steps wrote all of this, so it need not wait for the GEMM that produces q, k and v.
  const Span<T, kSize> span(a, sequence, kv_head);
  CacheTile<T, kSize> tile;
  tile.start = span.first + split * kRoundSlots + warp * kTileSlots;
  if (tile.start <= span.last) tile.load(span);
  span.prefetch(tile.start + stride);
  if (a.q.norm && warp < 2)
    prefetch_to_l2(static_cast<const T*>(warp ? a.k.norm : a.q.norm) + lane() * (kSize / 32));
  if (a.sinks) prefetch_to_l2(static_cast<const T*>(a.sinks) + first_head);
  const bool has_new_slot = (span.last - span.first) % stride / kRoundSlots == split;
  wait_for_previous_kernel();
  let_next_kernel_start();

  const float* rotation = a.rotation + int64_t(sequence) * 2 * kSize;
#pragma unroll 1
  for (int i = warp; i < heads + 2 * has_new_slot; i += kWarps) {
    const bool is_query = i < heads, is_key = i == heads;
    const Attention::Projection& p = is_query ? a.q : is_key ? a.k : a.v;
    const int64_t start = sequence * p.stride + (is_query ? first_head + i : kv_head) * kSize;
    transform_head<T, kSize>(a, static_cast<const T*>(p.data) + start,
                             static_cast<const T*>(p.norm),
                             is_query ? rotation
                             : is_key ? rotation + kSize
                                      : nullptr,
                             is_query ? shared.queries[i] : shared.key_and_value[i - heads]);
  }
  __syncthreads();
  if (has_new_slot && skipped == 0 && warp < 2 && lane() < kSize / 8) {
    T* slot = (warp ? span.values : span.keys) + span.offset(span.last);
    reinterpret_cast<uint4*>(slot)[lane()] =
        reinterpret_cast<const uint4*>(shared.key_and_value[warp])[lane()];
  }

  WarpSoftmax<T, kSize> softmax;
  while (tile.start <= span.last) {
    span.prefetch(tile.start + 2 * stride);
    if (tile.start + kTileSlots > span.last) tile.insert(span.last, shared.key_and_value);
    softmax.add(a, tile, shared.queries[min(lane() / 4, heads - 1)]);
    if ((tile.start += stride) <= span.last) tile.load(span);
  }
  shared.store(warp, heads, softmax);
  __syncthreads();

#pragma unroll 1
  for (int i = threadIdx.x; i < heads * kSize; i += kWarps * kWarpSize) {
    const int head = i / kSize, element = i % kSize;
    Softmax merged = split == 0 ? sink_of<T>(a, first_head + head) : Softmax{};
    Softmax of_warps[kWarps];
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const auto& result = shared.results[w][head];
      of_warps[w] = {result.peak, result.total, result.sums[element]};
    }
    merged.merge(of_warps);
    const int64_t row = int64_t(sequence) * a.heads + first_head + head;
    if (in.splits == 1) {
      static_cast<T*>(a.out)[row * kSize + element] = merged.sum / merged.total;
    } else {
      in.parts[(row * in.splits + split) * kSize + element] = merged;
    }
  }
}

// A block for each head of each sequence, and a thread for each element.
template <class T>
__global__ void merge_splits_kernel(const __grid_constant__ Parameters in) {
  constexpr int kInFlight = 16;
  let_next_kernel_start();  // so that it fetches its weights while attention runs
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const Softmax* parts = in.parts + row * in.splits * blockDim.x + threadIdx.x;
  Softmax merged;
#pragma unroll 1
  for (int start = 0; start < in.splits; start += kInFlight) {
    Softmax loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i < in.splits) loaded[i] = parts[(start + i) * blockDim.x];
    }
    merged.merge(loaded);
  }
  static_cast<T*>(in.a.out)[row * blockDim.x + threadIdx.x] = merged.sum / merged.total;
}

// About one block to a multiprocessor. The second launch costs as much as two rounds of tiles.
int count_splits(const Attention& a, int64_t blocks, const Card& card) {
  const int rounds = ceil_div(std::min(a.capacity, a.window), warps_for(a.head_size) * kTileSlots);
  if (rounds <= 3) return 1;
  return std::clamp<int64_t>((card.sm_count + blocks / 4) / blocks, 1, rounds);
}

template <class T>
void launch_for(const Attention& a, Scratch& scratch, const Queue& queue) {
  const int groups = a.kv_heads * ceil_div(a.heads / a.kv_heads, kHeadsPerBlock);
  const int64_t rows = int64_t(a.batch) * a.heads;
  Parameters in = {a, count_splits(a, int64_t(a.batch) * groups, queue.card), nullptr};
  if (in.splits > 1)
    in.parts =
        static_cast<Softmax*>(scratch.allocate(rows * in.splits * a.head_size * sizeof(Softmax)));
  const Grid grid = {dim3(a.batch, groups, in.splits), kWarpSize * warps_for(a.head_size)};
  with_constant<64, 128, 256>(
      a.head_size, [&](auto size) { launch<attention_kernel<T, size()>>(queue, grid, in); });
  if (in.splits > 1) launch<merge_splits_kernel<T>>(queue, {dim3(rows), dim3(a.head_size)}, in);
}

}  // namespace

void launch_attention(const Attention& a, Scratch& scratch, const Queue& queue) {
  a.dtype == Dtype::float16 ? launch_for<__half>(a, scratch, queue)
                            : launch_for<__nv_bfloat16>(a, scratch, queue);
}

}  // namespace fp4::cuda
