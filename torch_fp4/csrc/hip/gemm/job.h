// The arguments of a GEMM launch, and the mapping from a block to its tile and its range of k.
#pragma once

#include "hip/common/epilogue.h"
#include "hip/gemm/groups.h"

namespace fp4::hip {

struct Job {
  Product product;
  uint32_t parts, token_tiles, row_tiles, k_split, stages, stages_per_block;
  uint32_t first_block, blocks;  // of this launch
  const void* staged_x;
  Epilogue epilogue;
};

// The hardware assigns blocks to the chiplets round-robin, and each chiplet has its own L2 cache.
// This renumbering gives each chiplet a contiguous range of tiles instead.
FP4_DEVICE uint32_t number_by_chiplet(uint32_t block, uint32_t blocks) {
  const uint32_t chiplet = block % kChiplets;
  return chiplet * (blocks / kChiplets) + std::min(chiplet, blocks % kChiplets) + block / kChiplets;
}

struct Place {
  uint32_t x_slice, out_slice, token_tile, row_tile, first_stage, end_stage;
  Tokens tokens;
};

template <Unit kUnit>
FP4_DEVICE Place find_place(const Job& job, int tile_tokens) {
  // Groups leave the last tiles idle, and renumbering would put all those on the last chiplets.
  const bool grouped = kUnit == Unit::bf16 && job.product.grouped;
  const uint32_t block =
      job.first_block + (grouped ? blockIdx.x : number_by_chiplet(blockIdx.x, job.blocks));
  const uint32_t tiles = job.token_tiles * job.row_tiles, tile = block % tiles;
  const uint32_t share = block / tiles;
  Place place;
  place.x_slice = share / job.k_split;
  place.first_stage = share % job.k_split * job.stages_per_block;
  place.end_stage = std::min(place.first_stage + job.stages_per_block, job.stages);

  // Consecutive blocks go through a band of token tiles before the next rows, and so share both x
  // and w in L2.
  const uint32_t band = grouped ? 1 : 8;
  const uint32_t band_start = tile / job.row_tiles / band * band;
  const uint32_t band_width = std::min(job.token_tiles - band_start, band);
  const uint32_t in_band = tile - band_start * job.row_tiles;
  place.token_tile = band_start + in_band % band_width;
  place.row_tile = in_band / band_width;

  place.tokens = find_tokens<kUnit>(job.product, place.x_slice, place.token_tile, tile_tokens);
  place.out_slice = grouped ? place.tokens.slice : share;
  return place;
}

}  // namespace fp4::hip
