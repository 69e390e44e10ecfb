// Runs a launch on the host: one block at a time, with a fiber for each thread.
//
// Kernels that are compiled with -fsanitize=thread call the __tsan functions below at every access.
// They are ours, not libtsan's, and check for races and for accesses outside the launch's buffers.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <vector>
#ifndef __x86_64__
#include <ucontext.h>
#endif

extern "C" {
struct SimulatorIndex { unsigned x; };
SimulatorIndex threadIdx, blockIdx;
}

namespace {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 << 10;

struct Span { char* start; int64_t size; };
enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

#ifdef __x86_64__
// swapcontext makes a system call, which is most of the time of a kernel with shuffles.
struct Context { void* stack; };
__attribute__((naked)) void switch_to(Context*, Context*) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}
void prepare(Context* context, char* stack, void (*start)()) {
  void** top = reinterpret_cast<void**>(stack + kStackBytes) - 2;
  *top = reinterpret_cast<void*>(start);
  context->stack = top - 6;
}
#else
using Context = ucontext_t;
void switch_to(Context* from, Context* to) { swapcontext(from, to); }
void prepare(Context* context, char* stack, void (*start)()) {
  getcontext(context);
  context->uc_stack = {stack, 0, kStackBytes};
  makecontext(context, start, 0);
}
#endif

struct Thread { Context context; State state; int line, distance; uint64_t sent, received; };

// Who touched a byte last. Blocks count from 1, and a phase ends at each barrier.
struct Touch { unsigned block, phase; uint16_t thread; bool by_other_threads, by_other_blocks; };
struct Cell { Touch write, read; };

Thread threads[kMaxThreads];
Context scheduler;
alignas(64) char stacks[kMaxThreads][kStackBytes];
void (*kernel)(void**);
void** arguments;
std::vector<Span> buffers;
Span shared;
unsigned phase;
char message[256];
std::unordered_map<uintptr_t, std::unique_ptr<Cell[]>> pages;
int64_t global_bytes;

void yield(State state) {
  threads[threadIdx.x].state = state;
  switch_to(&threads[threadIdx.x].context, &scheduler);
}

void start_thread() {
  kernel(arguments);
  yield(State::kDone);
}

void note_failure(const char* what) {
  snprintf(message, sizeof message, "%s, in thread %u of block %u", what, threadIdx.x, blockIdx.x);
}

void fail(const char* what) {
  note_failure(what);
  yield(State::kDone);
}

// A warp runs as far as it can before the next one starts, or a missing barrier would stay hidden.
bool run_warp(unsigned first, unsigned end) {
  while (true) {
    for (threadIdx.x = first; threadIdx.x < end; threadIdx.x++) {
      if (threads[threadIdx.x].state == State::kReady) switch_to(&scheduler, &threads[threadIdx.x].context);
      if (*message) return false;
    }
    const auto shuffles = [](const Thread& thread) { return thread.state == State::kAtShuffle; };
    const unsigned count = std::count_if(threads + first, threads + end, shuffles);
    if (count == 0) return true;
    if (count != kWarp) return note_failure("only part of a warp reaches a shuffle"), false;
    for (unsigned n = first; n < end; n++) {
      threads[n].received = threads[n ^ threads[n].distance].sent;
      threads[n].state = State::kReady;
    }
  }
}

bool run_block(unsigned count) {
  for (unsigned n = 0; n < count; n++) {
    prepare(&threads[n].context, stacks[n], start_thread);
    threads[n].state = State::kReady;
  }
  for (const unsigned warps = (count + kWarp - 1) / kWarp;; phase++) {
    for (unsigned n = 0; n < warps; n++) {
      const unsigned first = n * kWarp;
      if (!run_warp(first, std::min(first + kWarp, count))) return false;
    }
    for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) {
      const Thread& thread = threads[threadIdx.x];
      if (thread.state != threads[0].state || (thread.state == State::kAtBarrier && thread.line != threads[0].line))
        return note_failure("the threads of a block do not reach the same barrier"), false;
    }
    if (threads[0].state == State::kDone) return true;
    for (unsigned n = 0; n < count; n++) threads[n].state = State::kReady;
  }
}

bool holds(const Span& span, const char* address, size_t size) {
  return address >= span.start && address + size <= span.start + span.size;
}

bool is_unordered(const Touch& touch, bool is_shared) {
  if (!touch.block) return false;
  if (touch.block != blockIdx.x + 1) return !is_shared;
  if (touch.by_other_blocks && !is_shared) return true;
  return touch.phase == phase && (touch.thread != threadIdx.x || touch.by_other_threads);
}

void record(Touch& touch) {
  const bool is_same_block = touch.block == blockIdx.x + 1;
  touch.by_other_blocks |= touch.block && !is_same_block;
  touch.by_other_threads = is_same_block && touch.phase == phase && (touch.by_other_threads || touch.thread != threadIdx.x);
  touch.block = blockIdx.x + 1, touch.phase = phase, touch.thread = threadIdx.x;
}

bool is_in_a_buffer(const char* address, size_t size) {
  return std::any_of(buffers.begin(), buffers.end(), [&](const Span& span) { return holds(span, address, size); });
}

void check(void* pointer, size_t size, bool is_write) {
  const char* address = static_cast<char*>(pointer);
  if (holds({stacks[0], sizeof stacks}, address, size) || pointer == &threadIdx || pointer == &blockIdx) return;
  const bool is_shared = holds(shared, address, size);
  if (!is_shared && !is_in_a_buffer(address, size))
    fail(is_write ? "a write is out of bounds" : "a read is out of bounds");
  global_bytes += is_shared ? 0 : size;
  for (uintptr_t at = reinterpret_cast<uintptr_t>(address), end = at + size; at < end; at++) {
    auto& page = pages[at / 4096];
    if (!page) page = std::make_unique<Cell[]>(4096);
    Cell& cell = page[at % 4096];
    if (is_unordered(cell.write, is_shared)) fail(is_write ? "a race of two writes" : "a race of a read with a write");
    if (is_write && is_unordered(cell.read, is_shared)) fail("a race of a write with a read");
    if (!is_write && is_shared && cell.write.block != blockIdx.x + 1) fail("a read of shared memory that nothing wrote");
    record(is_write ? cell.write : cell.read);
  }
}

}  // namespace

extern "C" {

// Gives null, or what went wrong. Without `needs_fibers`, each thread is a plain call.
const char* simulator_launch(void (*function)(void**), void** values, const Span* spans, int span_count,
                             unsigned blocks, unsigned count, char* (*shared_edge)(int),
                             bool needs_fibers) {
  kernel = function, arguments = values, *message = 0, phase = 0;
  buffers.assign(spans, spans + span_count);
  shared = {shared_edge(0), shared_edge(1) - shared_edge(0)};
  pages.clear();
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    if (!needs_fibers) {
      for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) kernel(arguments);
      continue;
    }
    if (shared.size) memset(shared.start, 0xFF, shared.size);
    if (!run_block(count)) return message;
  }
  return nullptr;
}

int64_t simulator_global_bytes() { return global_bytes; }

void simulator_barrier(int line) {
  threads[threadIdx.x].line = line;
  yield(State::kAtBarrier);
}

uint64_t simulator_shuffle(uint64_t bits, int distance) {
  Thread& thread = threads[threadIdx.x];
  thread.sent = bits, thread.distance = distance;
  yield(State::kAtShuffle);
  return thread.received;
}

// An atomic on a narrow element takes its whole word, which may reach past the last element.
void simulator_atomic(void* address, size_t) {
  if (!is_in_a_buffer(static_cast<char*>(address), 1)) fail("an atomic is out of bounds");
}

#define ACCESS(size)                                                     \
  void __tsan_read##size(void* at) { check(at, size, false); }           \
  void __tsan_write##size(void* at) { check(at, size, true); }           \
  void __tsan_unaligned_read##size(void* at) { check(at, size, false); } \
  void __tsan_unaligned_write##size(void* at) { check(at, size, true); }
ACCESS(1) ACCESS(2) ACCESS(4) ACCESS(8) ACCESS(16)
void __tsan_read_range(void* at, size_t size) { check(at, size, false); }
void __tsan_write_range(void* at, size_t size) { check(at, size, true); }
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __ubsan_handle_out_of_bounds(void*, void*) { fail("an index of a shared array is out of bounds"); }
void __ubsan_handle_type_mismatch_v1(void*, void*) { fail("an access is misaligned"); }
}
