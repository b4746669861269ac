// Checks of csrc/core alone. tests/test_core.py builds this under sanitizers and runs each check by name.
#include <fcntl.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <string>
#include <thread>
#include <unordered_map>

#include "core/caching_allocator.h"
#include "core/labels.h"

using namespace inductor_mem;

#define CHECK(condition)                                                         \
  if (!(condition)) {                                                            \
    std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
    std::abort();                                                                \
  }

namespace {

constexpr size_t kMiB = CachingAllocator::kMiB;

// Addresses with no memory behind them, up to a limit.
struct PretendPages : PageSource {
  void* map(size_t size, bool) override {
    if (mapped + size > limit) return nullptr;
    mapped += size;
    ++maps;
    return reinterpret_cast<void*>(next += uint64_t{1} << 36);
  }
  void unmap(void*, size_t size) override { mapped -= size; }

  size_t limit = SIZE_MAX, mapped = 0, maps = 0;
  uint64_t next = 0;
};

struct Fixture {
  Fixture() { ledger.set_tracking(true); }
  char* allocate(size_t size) { return static_cast<char*>(allocator.allocate(size, {})); }
  void release(void* pointer) { CHECK(allocator.release(pointer)); }

  PretendPages pages;
  Ledger ledger;
  CachingAllocator allocator{pages, ledger};
};

void address_map_matches_the_standard_one() {
  std::mt19937_64 random(1);
  AddressMap<uint64_t> ours;
  std::unordered_map<uint64_t, uint64_t> standard;
  for (uint64_t step = 0; step < 300'000; ++step) {
    const uint64_t address = 64 * (1 + random() % 3000);
    const uint64_t* found = ours.find(address);
    CHECK(found == nullptr ? !standard.contains(address) : *found == standard.at(address));
    if (random() % 2 == 0) {
      ours.insert_or_assign(address, standard[address] = step);
    } else {
      ours.erase(address);
      standard.erase(address);
    }
    CHECK(ours.size() == standard.size());
  }
}

void best_fit_splits_and_coalesces() {
  Fixture f;
  char *a = f.allocate(3000), *b = f.allocate(1), *c = f.allocate(1000), *d = f.allocate(1);
  CHECK(b == a + 3008 && c == b + 64 && f.pages.mapped == 2 * kMiB);
  f.release(a);
  f.release(c);
  CHECK(f.allocate(900) == c);  // the tighter hole, though not the first
  f.release(c);
  f.release(b);
  CHECK(f.allocate(3008 + 64 + 1024) == a);
  f.release(a);
  f.release(d);
  CHECK(f.allocator.segments().at(0).blocks.size() == 1);
  CHECK(!f.allocator.release(d));
}

void small_and_large_blocks_keep_to_their_pools() {
  Fixture f;
  f.release(f.allocate(kMiB + 1));
  CHECK(f.pages.mapped == 20 * kMiB);
  f.allocate(kMiB);
  CHECK(f.pages.mapped == 22 * kMiB);
  f.allocate(21 * kMiB);
  CHECK(f.pages.mapped == 44 * kMiB);
}

void cache_is_bounded_while_sizes_keep_growing() {
  Fixture f;
  for (size_t size = 16 * kMiB; size < 1024 * kMiB; size += 2 * kMiB) {
    f.release(f.allocate(size));
    CHECK(f.pages.mapped <= size + size / 4 + 64 * kMiB);
  }
  f.allocator.set_caching(false);
  CHECK(f.pages.mapped == 0);
}

void repeated_step_stops_mapping() {
  Fixture f;
  size_t maps_after_warm_up = 0;
  for (int step = 0; step < 10; ++step) {
    std::vector<char*> held;
    for (size_t size : {100 * kMiB, 3 * kMiB, size_t{5000}, 40 * kMiB, 100 * kMiB}) held.push_back(f.allocate(size));
    for (char* pointer : held) f.release(pointer);
    if (step == 1) maps_after_warm_up = f.pages.maps;
  }
  CHECK(f.pages.maps == maps_after_warm_up);
}

void failure_empties_the_cache_and_retries() {
  Fixture f;
  f.pages.limit = 50 * kMiB;
  f.release(f.allocate(30 * kMiB));
  CHECK(f.allocate(40 * kMiB) != nullptr);
  for (size_t size : {20 * kMiB, SIZE_MAX}) {
    CHECK(f.allocate(size) == nullptr);
    CHECK(f.ledger.recent().back().action == Action::kOutOfMemory);
  }
}

void threads_pass_blocks_without_harming_them() {
  AnonymousPages pages;
  Ledger ledger;
  ledger.set_tracking(true);
  CachingAllocator allocator(pages, ledger);
  std::vector<std::atomic<size_t*>> shelves(64);
  const auto check_and_release = [&](size_t* block) {
    if (block == nullptr) return;
    CHECK(block[block[0] - 1] == block[0]);
    CHECK(allocator.release(block));
  };
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int step = 0; step < 20'000; ++step) {
        const size_t words = 1 + random() % (size_t{1} << random() % 22);
        auto* block = static_cast<size_t*>(allocator.allocate(words * sizeof(size_t), {}));
        CHECK(reinterpret_cast<uintptr_t>(block) % 64 == 0);
        block[0] = block[words - 1] = words;
        check_and_release(shelves[random() % shelves.size()].exchange(block));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();

  for (const auto& segment : allocator.segments()) {
    uint64_t next = segment.address;
    bool after_free_block = false;
    for (const auto& block : segment.blocks) {
      CHECK(block.address == next && block.requested_size <= block.size);
      CHECK(!(after_free_block && block.requested_size == 0));
      CHECK(ledger.find(block.address).value_or(Ledger::Block{}).size == block.requested_size);
      after_free_block = block.requested_size == 0;
      next += block.size;
    }
    CHECK(next == segment.address + segment.size);
  }
  for (auto& shelf : shelves) check_and_release(shelf);
  allocator.set_caching(false);
  CHECK(ledger.live().empty());
}

void ledger_unmaps_parts_of_segments() {
  Ledger ledger;
  ledger.set_tracking(true);
  ledger.observe({.address = 100, .size = 100, .action = Action::kSegmentMap});
  ledger.observe({.address = 200, .size = 100, .action = Action::kSegmentMap});
  ledger.observe({.address = 150, .size = 120, .action = Action::kSegmentUnmap});
  const std::vector<Event> left = ledger.live();
  CHECK(left.size() == 2 && left[0].size == 50 && left[1].address == 270 && left[1].size == 30);
}

void ledger_drops_a_reading_that_events_overtook() {
  Ledger ledger;
  ledger.set_tracking(true);
  ledger.begin_catch_up();
  ledger.observe({.address = 512, .size = 8, .action = Action::kFree});
  ledger.observe({.address = 512, .size = 2048, .action = Action::kExistingSegment});
  ledger.observe({.address = 512, .size = 8, .action = Action::kExistingBlock});
  ledger.observe({.address = 1024, .size = 8, .action = Action::kExistingBlock});
  ledger.end_catch_up();
  CHECK(!ledger.find(512) && ledger.find(1024) && ledger.recent().size() == 2);
}

void clock_follows_the_real_one_from_any_counter() {
  EventClock ours, real;
  int late = 0;
  for (int step = 0; step < 200'000; ++step) {
    const uint64_t before = real.read(), previous = ours.latest();
    const uint64_t time = ours.at(step == 100'000 ? 1 : 3 * before);  // once, the counter jumps back
    CHECK(time >= previous && time < real.read() + 2'000'000);
    late += time + 2'000'000 < before;  // for a few calls after a jump, or after this thread was paused
  }
  CHECK(late < 2000);
}

void id_table_finds_what_was_defined() {
  static IdTable<uint32_t> table;
  for (uint32_t id = 0; id < 5000; id += 3) table.define(id, id);
  for (uint32_t id = 0; id < 20'000; ++id) CHECK(id % 3 == 0 && id < 5000 ? *table.find(id) == id : !table.find(id));
}

// For the Python side to read back: every field differs, and the chunks are small.
void write_events(const char* folder) {
  EventFile file(open(folder, O_RDONLY | O_DIRECTORY), 4);
  for (uint64_t row = 0; row < 10; ++row) file.append({row, 1, 2, 3, {4, 5, 6}, -7, 8, Action::kClaim});
  file.finish();
  CHECK(file.error() == 0 && file.written() == 10);
}

}  // namespace

int main(int count, char** arguments) {
#define NAMED(check) \
  {                  \
    #check, check    \
  }
  const std::map<std::string, void (*)()> checks = {
      NAMED(address_map_matches_the_standard_one),
      NAMED(best_fit_splits_and_coalesces),
      NAMED(small_and_large_blocks_keep_to_their_pools),
      NAMED(cache_is_bounded_while_sizes_keep_growing),
      NAMED(repeated_step_stops_mapping),
      NAMED(failure_empties_the_cache_and_retries),
      NAMED(threads_pass_blocks_without_harming_them),
      NAMED(clock_follows_the_real_one_from_any_counter),
      NAMED(id_table_finds_what_was_defined),
      NAMED(ledger_unmaps_parts_of_segments),
      NAMED(ledger_drops_a_reading_that_events_overtook),
  };
  if (count == 3) {
    write_events(arguments[2]);
  } else {
    checks.at(arguments[1])();
  }
}
