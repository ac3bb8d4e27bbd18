// The routing of tokens to experts. An assignment is one of a token's top-k choices, and has one
// row in the layer's scratch memory. A tile is up to `tile_tokens` such rows of one expert.
#pragma once

#include "core/experts.h"
#include "cuda/common/divisor.cuh"
#include "cuda/plan/experts_plan.h"

namespace fp4::cuda {

struct alignas(16) SortedTile {
  int expert, first_row, rows;
};

// What the sort writes. An expert's rows follow each other.
struct SortedRouting {
  int* tile_count = nullptr;
  SortedTile* tiles = nullptr;  // the widest first
  int* token_of_row = nullptr;
  int* row_of_assignment = nullptr;  // negative if it names no expert
};

struct Routing {
  Assignments assignments;
  int count, experts, tile_tokens;
  Divisor top_k;
  SortedRouting sorted;  // all null for the gemv kernel, where an assignment's row is its number

  // Negative if the assignment names no expert. The load bypasses L1, so an early call leaves no
  // stale line behind.
  FP4_DEVICE int expert_of(int assignment) const {
    // With no branch, so that several can be in flight.
    int64_t wide = -1;
    int narrow = -1;
    load_from_l2_if(assignment < count && assignments.is_int64,
                    static_cast<const int64_t*>(assignments.experts) + assignment, wide);
    load_from_l2_if(assignment < count && !assignments.is_int64,
                    static_cast<const int*>(assignments.experts) + assignment, narrow);
    const uint64_t expert = assignments.is_int64 ? wide : narrow;
    return expert < uint64_t(experts) ? int(expert) : -1;
  }
};

}  // namespace fp4::cuda
