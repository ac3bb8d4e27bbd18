// The constants of the cost model, fitted on Hopper. Only the order of the estimates matters.
//
// benchmarks/fit_costs.py reads and rewrites this file, so each constant is a positive double on a
// line of its own. Names that end in _us are times; the others are factors, or say their unit.
#pragma once

namespace fp4::cuda {

struct Costs {
  // Reading the weight.
  double read_factor = 1.238;       // over the time at the published bandwidth
  double whole_rows_factor = 0.92;  // memory is faster when whole rows are read in order
  double unfilled_tiles_per_group = 0.45;

  double serial_launch_us = 1.437;  // for each kernel, without programmatic dependent launch

  // A pass that copies the operands into aligned rows.
  double w_pass_start_us = 1.006;
  double w_pass_factor = 0.9364;  // over the time to move its bytes at the published bandwidth
  double w_pass_cached_factor = 0.7449;  // the same if the copy stays in L2

  // A first pass over x. Rates are for a million elements.
  double x_pass_start_us = 1.2;
  double x_pass_nvfp4_us = 0.67;
  double x_pass_rate_us = 1.3;
  double x_pass_crowded_rate_us = 90;  // on one multiprocessor
  double x_pass_crowded_most_us = 5.5;
  double fp8_pass_start_us = 3.54;
  double fp8_pass_rate_us = 0.6058;
  double fp8_pass_read_factor = 1.494;  // over the time to read the weight's scales
  double norm_pass_start_us = 1.5;
  double norm_pass_rate_us = 1.3;

  double gemv_start_us = 1.9;
  double gemv_nvfp4_x_us = 2.2;
  double gemv_step_us = 0.11;

  // A wide tile has over eight tokens, and takes two mma instructions.
  double skinny_start_us = 1.4;
  double skinny_grouped_start_us = 2.6;
  double skinny_load_x_us = 1.2;
  double skinny_load_x_per_warp_us = 0.012;
  double skinny_wide_load_x_per_warp_us = 0.11;
  double skinny_step_us = 0.24;
  double skinny_wide_step_us = 0.28;
  double skinny_least_tile_us = 0.4;

  double tiny_start_us = 1;
  double tiny_warp_us = 0.044;
  double tiny_load_x_us = 0.007;
  double tiny_round_x_us = 0.01;
  double tiny_read_factor = 0.39;

  // A step is one warp's 128 of k.
  double mma_start_us = 0.9414;
  double mma_grouped_start_us = 0.9102;
  double mma_unpack_us = 0.1121;   // for 16 rows
  double mma_load_x_us = 0.02606;  // for 8 tokens, as are the next two
  double mma_mxfp4_x_us = 0.104;
  double mma_nvfp4_x_us = 0.6784;
  double mma_tensor_factor = 1.902;  // over the time at the published rate
  double mma_warp_us = 0.3039;
  double mma_reduce_us = 0.02616;  // for each warp of a block
  double mma_lone_stall_factor = 0.8996;
  double mma_stall_factor = 0.4509;
  double mma_step_latency_us = 0.8172;
  double mma_ramp_read_factor = 0.3929;
  double mma_ramp_most_us = 2.281;

  // Times are for one pipeline stage of a block, but for the ends.
  double async_start_us = 1.721;
  double async_grouped_start_us = 3.768;
  double async_wave_us = 0.3898;
  double async_unpack_us = 0.1298;   // for 64 rows
  double async_load_x_us = 0.01957;  // for 8 tokens
  double async_tensor_factor = 1.084;
  double async_contention_factor = 0.224;
  double async_stall_us = 0.003228;
  double async_stall_factor = 0.6894;
  double async_latency_us = 0.5197;
  double async_read_factor = 0.9073;
  double async_store_us = 0.04427;  // for a thousand results
  double finish_start_us = 2.506;
  double finish_rate_us = 1.468;  // for a million terms

  double matmul_start_us = 6.428;  // for each slab and chunk
  double matmul_tensor_factor = 1.094;
  double matmul_pass_factor = 1.525;

  // Unpacking and tensor times are for one pipeline stage of 64 rows.
  double wgmma_start_us = 0.4;
  double wgmma_unpack_us = 0.14;
  double wgmma_fp8_unpack_us = 0.151;
  double wgmma_nvfp4_table_us = 0.01264;
  double wgmma_w8_unpack_us = 0.2;
  double wgmma_direct_unpack_us = 0.18;
  double wgmma_direct_short_unpack_us = 0.195;  // two warpgroups cannot hide its loads
  double wgmma_tensor_factor = 0.9603;          // over the time at the published rate
  double wgmma_promotion_factor = 1.1;          // wgmma_fp8 pauses to add up in float32
  double wgmma_contention_factor = 0.46;  // tensor cores and unpacking share the register file
  double wgmma_copy_kb_us = 0.009;
  double wgmma_wave_us = 1.6;
  double wgmma_store_us = 0.034;  // for a thousand results, as are the next two
  double wgmma_block_sum_us = 0.018;
  double wgmma_cluster_sum_us = 0.18;
  double wgmma_cluster_start_us = 0.4;
  double wgmma_shrunk_factor = 1.12;  // the widest grouped tile then has few warps to hide behind
  double wgmma_long_multicast_factor = 0.98;  // it saves power, which limits only long products
  double wgmma_short_multicast_factor = 1.01;
};

}  // namespace fp4::cuda
