// What a launch of the GEMM family is given, and which part of it a block takes.
#pragma once

#include "hip/common/epilogue.h"

namespace fp4::hip {

struct Job {
  int64_t m, n, k;
  uint32_t parts, token_tiles, row_tiles, k_split, stages, stages_per_block;
  uint32_t first_block, blocks;  // of this launch
  const void* staged_x;
  Operand x, w;
  Epilogue epilogue;
};

// The hardware deals blocks to the chiplets in turn, and each chiplet has an L2 cache of its own.
// This numbering gives each a run of neighbours instead.
FP4_DEVICE uint32_t number_by_chiplet(uint32_t block, uint32_t blocks) {
  const uint32_t chiplet = block % kChiplets;
  return chiplet * (blocks / kChiplets) + std::min(chiplet, blocks % kChiplets) + block / kChiplets;
}

struct Place {
  uint32_t slice, out_slice, token_tile, row_tile, first_stage, end_stage;

  FP4_DEVICE explicit Place(const Job& job) {
    const uint32_t block = job.first_block + number_by_chiplet(blockIdx.x, job.blocks);
    const uint32_t tiles = job.token_tiles * job.row_tiles, tile = block % tiles;
    out_slice = block / tiles;
    slice = out_slice / job.k_split;
    first_stage = out_slice % job.k_split * job.stages_per_block;
    end_stage = std::min(first_stage + job.stages_per_block, job.stages);

    // Neighbours walk along a band of token tiles, and so share both x and w.
    constexpr uint32_t kBand = 8;
    const uint32_t band_start = tile / job.row_tiles / kBand * kBand;
    const uint32_t band_width = std::min(job.token_tiles - band_start, uint32_t(kBand));
    const uint32_t in_band = tile - band_start * job.row_tiles;
    token_tile = band_start + in_band % band_width;
    row_tile = in_band / band_width;
  }
};

}  // namespace fp4::hip
