// Kernels that are compiled with -fsanitize=thread call the __tsan functions of scheduler.cpp at
// every access. They are ours, not libtsan's, and come here to look for races and overruns.

// Each count goes up at a barrier of its kind, so two touches with an equal one have none between.
struct Time { unsigned grid, block, warp; };

// Who touched a byte last, and whether others did too with no barrier since.
struct Touch { Time time; unsigned block; uint16_t thread; bool by_other_lanes, by_other_warps, by_other_blocks; };
struct Cell { Touch write, read; };

constexpr uintptr_t kPage = 1024;
Time now;
bool is_checked;
std::vector<Span> buffers;
Span shared;
std::unordered_map<uintptr_t, std::unique_ptr<Cell[]>> pages;
int64_t global_bytes;

void start_checking(const Span* spans, int count, int shared_bytes, bool checks) {
  buffers.assign(spans, spans + count);
  shared = {shared_memory, shared_bytes};
  now = {1, 0, 0}, is_checked = checks;
  pages.clear();
}

bool holds(const Span& span, const char* address, size_t size) {
  return address >= span.start && address + size <= span.start + span.size;
}

bool is_in_a_buffer(const char* address, size_t size) {
  return std::any_of(buffers.begin(), buffers.end(), [&](const Span& span) { return holds(span, address, size); });
}

bool is_this_block(const Touch& touch) { return touch.time.grid == now.grid && touch.block == blockIdx.x; }

// The touch that this thread's makes of an earlier one. Each block has shared memory of its own.
Touch following(const Touch& old, bool is_shared) {
  const bool has_peers = is_this_block(old) && old.time.block == now.block;
  const bool is_this_warp = has_peers && old.thread / kWarp == threadIdx.x / kWarp;
  return {now, blockIdx.x, uint16_t(threadIdx.x),
          is_this_warp && old.time.warp == now.warp && (old.by_other_lanes || old.thread != threadIdx.x),
          has_peers && (old.by_other_warps || !is_this_warp),
          !is_shared && old.time.grid == now.grid && (old.by_other_blocks || old.block != blockIdx.x)};
}

bool is_unordered(const Touch& old, bool is_shared) {
  const Touch next = following(old, is_shared);
  return next.by_other_lanes || next.by_other_warps || next.by_other_blocks;
}

void check(const void* pointer, size_t size, bool is_write) {
  const char* address = static_cast<const char*>(pointer);
  if (holds(stacks, address, size) || pointer == &threadIdx || pointer == &blockIdx) return;
  const bool is_shared = holds(shared, address, size);
  if (!is_shared && !is_in_a_buffer(address, size))
    fail(is_write ? "a write is out of bounds" : "a read is out of bounds");
  global_bytes += is_shared ? 0 : size;
  Cell* page = nullptr;
  for (uintptr_t at = reinterpret_cast<uintptr_t>(address), end = at + size; at < end; at++) {
    if (!page || at % kPage == 0) {
      auto& found = pages[at / kPage];
      if (!found) found = std::make_unique<Cell[]>(kPage);
      page = found.get();
    }
    Cell& cell = page[at % kPage];
    if (is_unordered(cell.write, is_shared)) fail(is_write ? "a race of two writes" : "a race of a read with a write");
    if (is_write && is_unordered(cell.read, is_shared)) fail("a race of a write with a read");
    if (!is_write && is_shared && !is_this_block(cell.write)) fail("a read of shared memory that nothing wrote");
    Touch& touch = is_write ? cell.write : cell.read;
    touch = following(touch, is_shared);
  }
}
