// Loops on torch's thread pool. No result depends on which thread runs which iteration.
#pragma once

#include <algorithm>
#include <atomic>

#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace fp4::cpu {

// Calls `body(begin, end)` on equal shares of [0, count), none much smaller than `grain`.
template <class Body>
void for_each_share(const Context& context, int64_t count, int64_t grain, Body body) {
  if (count <= grain || context.threads <= 1) {
    if (count > 0) body(0, count);
    return;
  }
  context.parallel_for(
      count, grain,
      [](int64_t begin, int64_t end, void* state) { (*static_cast<Body*>(state))(begin, end); },
      &body);
}

// Calls `body(task)` for every task. Threads take them as they come free, because the cores of a
// laptop differ in speed and those of a server are shared.
template <class Body>
void for_each_task(const Context& context, int threads, int64_t tasks, Body body) {
  std::atomic<int64_t> next{0};
  for_each_share(context, std::min<int64_t>(threads, tasks), 1, [&](int64_t, int64_t) {
    for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) body(task);
  });
}

// Calls `body(span)` for every span of a [slices, rows, k] array.
template <class Body>
void for_each_span(const Context& context, int64_t slices, int64_t rows, int64_t k, Body body) {
  constexpr int64_t kGrainSpans = 128;  // tens of microseconds, well above the cost of a fork
  const int64_t spans = ceil_div(k, kSpanElements);
  for_each_share(context, slices * rows * spans, kGrainSpans, [&](int64_t begin, int64_t end) {
    Span span{begin / spans / rows, begin / spans % rows, begin % spans * kSpanElements, 0};
    for (int64_t index = begin; index < end; ++index) {
      span.k_count = int(std::min<int64_t>(kSpanElements, k - span.k_begin));
      body(span);
      if ((span.k_begin += kSpanElements) < k) continue;
      span.k_begin = 0;
      if (++span.row < rows) continue;
      span.row = 0;
      ++span.slice;
    }
  });
}

}  // namespace fp4::cpu
