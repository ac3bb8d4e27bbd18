#include "workgroup.h"

#include <algorithm>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace fp4::hip {
using Words = uint32_t __attribute__((vector_size(16)));
Words lds[64 * 1024 / sizeof(Words)];
}  // namespace fp4::hip

// Saves the x86-64 callee-saved registers and the stack pointer in `*from`, and resumes `to`.
// swapcontext would make a system call for each switch.
extern "C" void switch_fiber(void** from, void* to);
asm(R"(
  .pushsection .text
  switch_fiber:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
  .popsection
)");

namespace model {

unsigned thread_index, block_index;

namespace {

constexpr int kMaxThreads = 256;
constexpr int kSavedRegisters = 6;
constexpr uint8_t kPoison = 0xFF;  // NaN as a scale of either format, and as any float

enum class State { ready, in_instruction, at_barrier, returned };

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

struct Lane {
  State state;
  void* stack_pointer;
  WaveInstruction instruction;
  void* operands;
  std::vector<Copy> copies;
  alignas(16) void* stack[8192];
};

Lane lanes[kMaxThreads];
void* scheduler;
std::function<void()> running_kernel;
const char* failure;

void suspend(State state) {
  lanes[thread_index].state = state;
  switch_fiber(&lanes[thread_index].stack_pointer, scheduler);
}

void lane_main() {
  running_kernel();
  suspend(State::returned);
}

void reset(Lane& lane) {
  // As if lane_main had been called, which leaves the stack 8 bytes off a multiple of 16.
  void** entry = std::end(lane.stack) - 2;
  *entry = reinterpret_cast<void*>(lane_main);
  lane.stack_pointer = entry - kSavedRegisters;
  lane.state = State::ready;
  lane.copies.clear();
}

// Returns whether the wave has stopped at a barrier.
bool run_wave(int index) {
  const std::span<Lane, kLanes> wave(lanes + index * kLanes, kLanes);
  if (wave[0].state == State::returned) return false;
  while (!failure) {
    void* operands[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      thread_index = index * kLanes + i;
      switch_fiber(&scheduler, wave[i].stack_pointer);
      operands[i] = wave[i].operands;
    }
    const State state = wave[0].state;
    for (const Lane& lane : wave) {
      if (lane.state != state ||
          (state == State::in_instruction && lane.instruction != wave[0].instruction))
        fail("an MFMA, a barrier or the like in only part of a wave");
    }
    if (failure || state != State::in_instruction) return state == State::at_barrier;
    wave[0].instruction(operands);
  }
  return false;
}

void run_block(int threads, size_t lds_bytes) {
  const auto lds = std::span(reinterpret_cast<uint8_t*>(fp4::hip::lds), sizeof(fp4::hip::lds));
  const auto watched = lds.first(std::min(lds_bytes + 1024, lds.size()));
  std::ranges::fill(watched, kPoison);
  std::for_each_n(lanes, threads, reset);

  const int waves = threads / kLanes;
  for (bool at_barrier = true; at_barrier && !failure;) {
    at_barrier = false;
    for (int i = 0; i < waves; ++i) at_barrier |= run_wave(block_index % 2 ? waves - 1 - i : i);
  }
  const auto beyond = watched.subspan(lds_bytes);
  if (std::ranges::count(beyond, kPoison) != std::ssize(beyond))
    fail("a write past the end of LDS");
}

}  // namespace

void run_grid(unsigned blocks, unsigned threads, size_t lds_bytes, std::function<void()> kernel) {
  failure = nullptr;
  if (blocks == 0 || threads > kMaxThreads || threads % kLanes || lds_bytes > sizeof(fp4::hip::lds))
    fail("a launch outside the limits");
  running_kernel = std::move(kernel);
  for (block_index = 0; block_index < blocks && !failure; ++block_index)
    run_block(threads, lds_bytes);
  if (failure) throw std::runtime_error(std::string("the wavefront model met ") + failure);
}

void barrier() { suspend(State::at_barrier); }

void join_wave(WaveInstruction execute, void* operands) {
  lanes[thread_index].instruction = execute;
  lanes[thread_index].operands = operands;
  suspend(State::in_instruction);
}

void start_copy(void* to, const void* from, size_t bytes) {
  std::memset(to, kPoison, bytes);
  lanes[thread_index].copies.push_back({to, from, bytes});
}

void finish_copies() {
  for (const Copy& copy : lanes[thread_index].copies) std::memcpy(copy.to, copy.from, copy.bytes);
  lanes[thread_index].copies.clear();
}

void fail(const char* reason) {
  if (!failure) failure = reason;
}

}  // namespace model
