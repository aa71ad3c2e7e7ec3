// Built without sanitizers, which cannot follow a change of stack.

#include "tests/cuda/emulator/block.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "cuda_runtime.h"

// NOLINTNEXTLINE(readability-identifier-naming): what the kernels declare.
uint4 moe_shared_memory[moe::emulator::kMostSharedBytes / sizeof(uint4)];

namespace moe::emulator {

Place place;

namespace {

enum class State : uint8_t { kReady, kAtWarp, kAtBlock, kEnded };

// For __builtin_setjmp. swapcontext makes a system call on every switch.
using Registers = std::array<void*, 5>;

struct Fibre {
  Registers registers{};
  bool started = false;
  State state = State::kEnded;
  Index thread;
};

std::array<Fibre, kMostThreads> fibres;
Fibre* running = nullptr;
Registers scheduler;
const std::function<void()>* body = nullptr;
// A lane may send its next message before a slower one has read the last.
Message messages[2][kLanes];
int round = 0;

// NOLINTBEGIN(clang-diagnostic-unknown-attributes): only gcc builds this.
// "noipa": a caller must not assume that any register survives these.
[[gnu::noipa]] void JumpTo(Registers& to) { __builtin_longjmp(to.data(), 1); }

[[gnu::noipa]] void Yield(State state) {
  running->state = state;
  if (__builtin_setjmp(running->registers.data()) == 0) JumpTo(scheduler);
}

void RunThreads() {
  for (;;) {
    (*body)();
    Yield(State::kEnded);
  }
}

[[gnu::noipa]] void Start() {
  constexpr size_t kStack = 128 << 10;
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = mmap(nullptr, kStack, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  Require(context.uc_stack.ss_sp != MAP_FAILED, "no memory for a stack");
  context.uc_stack.ss_size = kStack;
  makecontext(&context, RunThreads, 0);
  running->started = true;
  setcontext(&context);
}

[[gnu::noipa]] void Resume(Fibre& fibre) {
  running = &fibre;
  place.thread = fibre.thread;
  if (__builtin_setjmp(scheduler.data()) != 0) return;
  if (!running->started) Start();
  JumpTo(running->registers);
}

// NOLINTEND(clang-diagnostic-unknown-attributes)

Index IndexOf(int64_t number, Index size) {
  return {static_cast<unsigned>(number % size.x),
          static_cast<unsigned>(number / size.x % size.y),
          static_cast<unsigned>(number / size.x / size.y)};
}

// The same orders on every run, unless MOE_EMULATOR_SEED changes them.
std::vector<int> Shuffled(int64_t count) {
  static const char* const seed = std::getenv("MOE_EMULATOR_SEED");
  static std::minstd_rand random(
      seed == nullptr ? 1 : std::strtoul(seed, nullptr, 10));
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  return order;
}

// Until each lane has ended or waits for the block. Returns whether any waits.
bool RunWarp(std::span<Fibre> lanes, const std::vector<int>& order) {
  for (;;) {
    int at_warp = 0;
    bool at_block = false;
    for (const int lane : order) {
      if (lane >= std::ssize(lanes) || lanes[lane].state == State::kEnded)
        continue;
      place.lane = lane;
      Resume(lanes[lane]);
      at_warp += lanes[lane].state == State::kAtWarp ? 1 : 0;
      at_block = at_block || lanes[lane].state == State::kAtBlock;
    }
    if (at_warp == 0) return at_block;
    Require(at_warp == kLanes, "only some lanes reached a warp's operation");
    round ^= 1;
  }
}

void RunBlock(std::span<Fibre> threads) {
  for (Fibre& fibre : threads) fibre.state = State::kReady;
  const std::vector<int> lanes = Shuffled(kLanes);
  for (bool waiting = true; waiting;) {
    waiting = false;
    for (const int warp :
         Shuffled((std::ssize(threads) + kLanes - 1) / kLanes)) {
      const std::span<Fibre> rest = threads.subspan(size_t{kLanes} * warp);
      waiting =
          RunWarp(rest.first(std::min<size_t>(kLanes, rest.size())), lanes) ||
          waiting;
    }
    Require(!waiting ||
                std::ranges::count(threads, State::kEnded, &Fibre::state) == 0,
            "only some threads reached a barrier");
  }
}

}  // namespace

void RunGrid(Index grid, Index block, size_t shared_bytes,
             const std::function<void()>& kernel) {
  body = &kernel;
  place.grid_size = grid;
  place.block_size = block;
  const std::span<Fibre> threads = std::span(fibres).first(block.count());
  for (int64_t i = 0; i < block.count(); ++i)
    threads[i].thread = IndexOf(i, block);
  auto* shared = reinterpret_cast<std::byte*>(moe_shared_memory);
  __asan_poison_memory_region(shared + shared_bytes,
                              kMostSharedBytes - shared_bytes);
  for (const int number : Shuffled(grid.count())) {
    place.block = IndexOf(number, grid);
    std::memset(shared, 0xFF, shared_bytes);
    RunBlock(threads);
  }
  __asan_unpoison_memory_region(shared, kMostSharedBytes);
}

void WaitForBlock() { Yield(State::kAtBlock); }

const Message* Exchange(const Message& message) {
  Message* all = messages[round];
  all[place.lane] = message;
  Yield(State::kAtWarp);
  return all;
}

void Require(bool holds, const char* fault) {
  if (holds) return;
  std::fprintf(stderr, "emulated GPU: %s\n", fault);
  std::abort();
}

}  // namespace moe::emulator
