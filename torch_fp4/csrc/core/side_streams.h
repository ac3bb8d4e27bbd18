// `streams=S`: the slices of a product on side streams, for any GPU runtime.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <vector>

#include "core/problem.h"

namespace fp4 {

inline Product slice_of(const Product& p, int64_t slice) {
  const auto advance = [slice](auto*& data, int64_t stride) {
    if (data) data += slice * stride;
  };
  const auto bytes_before = [slice](const auto& view) {
    return view.index(slice, 0, 0) * (bits_per_element(view.dtype) / 8);
  };
  Product one = p;
  one.slices = 1;
  for (Operand* operand : {&one.x, &one.w}) {
    advance(operand->data, operand->slice_stride);
    advance(operand->scales.data, operand->scales.slice_stride);
    advance(operand->global_scale.data, operand->global_scale.slice_stride);
  }
  if (p.bias.data) one.bias.data = static_cast<const char*>(p.bias.data) + bytes_before(p.bias);
  one.out.data = static_cast<char*>(p.out.data) + bytes_before(p.out);
  return one;
}

// Scratch memory for slices that run in turn on one stream. Each reuses that of the one before it.
class SliceScratch final : public Scratch {
 public:
  explicit SliceScratch(
      Scratch& source, std::function<void()> after_allocating = [] {})
      : source_(source), after_allocating_(std::move(after_allocating)) {}

  Scratch& for_next_slice() { return used_ = 0, *this; }

  void* allocate(size_t bytes) override {
    if (used_ == buffers_.size()) buffers_.emplace_back();
    Buffer& buffer = buffers_[used_++];
    if (!buffer.data || buffer.bytes < bytes) {
      buffer = {source_.allocate(bytes), bytes};
      after_allocating_();
    }
    return buffer.data;
  }

 private:
  struct Buffer {
    void* data;
    size_t bytes;
  };

  Scratch& source_;
  std::function<void()> after_allocating_;
  std::vector<Buffer> buffers_;
  size_t used_ = 0;
};

// Calls `enqueue(slice, stream, scratch)` for each slice, between a fork from `main` and a join to
// it. `sides` grows to the number of streams used, which is at most `most`.
template <class SideStream, class Stream, class Enqueue>
void spread_slices(const Product& p, int64_t most, std::deque<SideStream>& sides, Stream main,
                   Scratch& scratch, Enqueue enqueue) {
  const size_t count = std::min(most, p.slices);
  while (sides.size() < count) sides.emplace_back();
  const auto join = [&] {
    for (size_t i = 0; i < count; ++i) sides[i].join_to(main);
  };
  std::vector<SliceScratch> scratches;
  for (size_t i = 0; i < count; ++i) {
    sides[i].fork_from(main);
    // In its deterministic mode torch fills new memory, on the main stream.
    scratches.emplace_back(scratch, [&, i] { sides[i].fork_from(main); });
  }
  try {
    for (int64_t slice = 0; slice < p.slices; ++slice)
      enqueue(slice_of(p, slice), sides[slice % count].get(),
              scratches[slice % count].for_next_slice());
  } catch (...) {
    join();  // the scratch memory is about to be freed for the main stream
    throw;
  }
  join();
}

}  // namespace fp4
