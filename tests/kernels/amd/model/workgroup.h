// A model of one workgroup at a time, with a fiber for each lane.
//
// A wave runs until all its lanes are at a barrier, and only then does the next begin. Waves thus
// drift as far apart as the hardware would let them, and a missing barrier shows. Every other
// block runs its waves in reverse.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace model {

constexpr int kLanes = 64;

struct Coordinate {
  unsigned x;
};

extern unsigned thread_index, block_index;

// Throws if the kernel does what the hardware forbids.
void run_grid(unsigned blocks, unsigned threads, size_t lds_bytes, std::function<void()> kernel);

void barrier();

// An instruction that needs the whole wave. Each lane brings its operands and waits; `execute`
// then runs once, on all of them.
using WaveInstruction = void (*)(void* const (&operands)[kLanes]);
void join_wave(WaveInstruction execute, void* operands);

// A copy into LDS. Its target holds NaN bytes until this lane waits for it.
void start_copy(void* to, const void* from, size_t bytes);
void finish_copies();

// Stops the grid, and makes `run_grid` throw.
void fail(const char* reason);

}  // namespace model
