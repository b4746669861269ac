// Checks of csrc/core alone. test_core.py builds this under sanitizers and runs each check by name.
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <unordered_map>

#include "core/caching_allocator.h"
#include "core/labels.h"
#include "core/node_table.h"
#include "core/sample_schedule.h"

using namespace inductor_mem;

#define CHECK(condition)                                                         \
  if (!(condition)) {                                                            \
    std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition); \
    std::abort();                                                                \
  }

// The two functions below take the place of the C library's, so that a check can make the folder slow or make it fail.
// The hook gets the function's name, and returns an errno value to fail with, or 0 to let the call go ahead.
std::function<int(std::string_view)> file_hook;

extern "C" int renameat(int from_folder, const char* from, int to_folder, const char* to) noexcept {
  if (file_hook && (errno = file_hook("renameat")) != 0) return -1;
  return syscall(SYS_renameat2, from_folder, from, to_folder, to, 0);
}

extern "C" int posix_fallocate(int file, off_t offset, off_t size) {
  if (const int error = file_hook ? file_hook("posix_fallocate") : 0) return error;
  return syscall(SYS_ftruncate, file, offset + size) == 0 ? 0 : errno;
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
  void unmap_part(void*, size_t size, bool, bool) override { mapped -= size; }
  void discard(void*, size_t size) override { discarded += size; }
  void offer(void*, size_t size) override { offered += size; }
  bool limits_mappings() override { return is_limited; }

  size_t limit = SIZE_MAX, mapped = 0, maps = 0, discarded = 0, offered = 0;
  bool is_limited = false;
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

void cache_is_bounded_while_small_blocks_pin_large_segments() {
  Fixture f;
  for (size_t kept = 0; kept < 30 * kMiB; kept += 3 * kMiB) {
    char* large = f.allocate(300 * kMiB);
    CHECK(f.pages.mapped <= (300 * kMiB + kept) * 5 / 4 + 64 * kMiB);
    f.release(large);
    f.allocate(3 * kMiB);
  }
}

void cut_leaves_a_segment_on_each_side() {
  Fixture f;
  f.release(f.allocate(60 * kMiB));
  char *head = f.allocate(3 * kMiB), *middle = f.allocate(52 * kMiB), *tail = f.allocate(5 * kMiB);
  f.release(middle);
  f.allocator.configure({.limit = 10 * kMiB});
  const auto segments = f.allocator.segments();
  CHECK(segments.size() == 2 && segments[0].size == 4 * kMiB && segments[1].size == 6 * kMiB);
  const Event cut = f.ledger.recent().back();
  CHECK(cut.action == Action::kSegmentUnmap && cut.address == segments[0].address + 4 * kMiB && cut.size == 50 * kMiB);
  f.release(head);
  f.release(tail);
  f.allocator.empty_cache();
  CHECK(f.pages.mapped == 0 && f.ledger.live().empty());
}

void very_large_block_keeps_its_pages_only_once_its_size_recurs() {
  Fixture f;
  f.release(f.allocate(64 * kMiB));
  CHECK(f.pages.discarded == 0);
  for (size_t size : {200 * kMiB, 200 * kMiB, 180 * kMiB}) f.release(f.allocate(size));
  CHECK(f.pages.discarded == 200 * kMiB);
  f.release(f.allocate(600 * kMiB));
  CHECK(f.pages.discarded == 800 * kMiB);
}

void idle_pages_past_a_share_are_offered_once() {
  Fixture f;
  f.allocator.configure({.offer_above = 100 * kMiB});
  std::vector<char*> held;
  for (int count = 0; count < 5; ++count) held.push_back(f.allocate(40 * kMiB));
  for (char* pointer : held) f.release(pointer);
  CHECK(f.pages.offered == 120 * kMiB && f.pages.mapped == 200 * kMiB);
  for (int count = 0; count < 100; ++count) f.release(f.allocate(4 * kMiB));
  CHECK(f.pages.offered == 120 * kMiB);
}

void limit_on_mappings_leaves_only_the_spare() {
  for (size_t size : {kMiB / 2, 3 * kMiB, 300 * kMiB}) {
    Fixture f;
    for (bool is_limited : {false, false, true}) {
      f.pages.is_limited = is_limited;
      std::vector<char*> held;
      while (held.size() * size < 300 * kMiB) held.push_back(f.allocate(size));
      for (char* pointer : held) f.release(pointer);
      CHECK(is_limited ? f.pages.mapped <= 64 * kMiB : f.pages.mapped >= 300 * kMiB);
    }
  }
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

void limit_empties_the_cache_then_takes_the_smallest_segment_then_fails() {
  Fixture f;
  f.allocator.configure({.limit = 40 * kMiB});
  f.release(f.allocate(30 * kMiB));
  CHECK(f.allocate(34 * kMiB) != nullptr && f.pages.mapped == 34 * kMiB);
  CHECK(f.allocate(3 * kMiB) != nullptr && f.pages.mapped == 38 * kMiB);
  CHECK(f.allocate(3 * kMiB) == nullptr && f.ledger.recent().back().address == 2 * kMiB);
  CHECK(f.allocate(1) != nullptr);
  const Statistics statistics = f.allocator.statistics();
  CHECK(statistics.num_alloc_retries == 3 && statistics.num_ooms == 1);
}

void oversize_blocks_are_kept_whole_for_requests_near_their_size() {
  Fixture f;
  f.allocator.configure({.max_split_size = 50 * kMiB, .spare = 1024 * kMiB});
  char* large = f.allocate(100 * kMiB);
  f.release(large);
  CHECK(f.allocate(30 * kMiB) != large && f.allocate(80 * kMiB) != large && f.allocate(81 * kMiB) == large);
  const Statistics statistics = f.allocator.statistics();
  CHECK(statistics.allocated_bytes.all.current == 210 * int64_t{kMiB});
  CHECK(statistics.oversize_allocations.current == 2 && statistics.oversize_segments.current == 2);
}

// Checks all that must hold between blocks, segments, statistics and the ledger. `live` has requested sizes.
void check_invariants(CachingAllocator& allocator, Ledger& ledger, const std::map<char*, size_t>& live) {
  Statistics counted;
  for (const auto& segment : allocator.segments()) {
    counted.segment.change(segment.small, 1);
    counted.reserved_bytes.change(segment.small, segment.size);
    uint64_t next = segment.address;
    bool after_free_block = false;
    for (const auto& block : segment.blocks) {
      const bool is_free = block.requested_size == 0;
      CHECK(block.address == next && block.address % 64 == 0 && block.requested_size <= block.size);
      CHECK(!(after_free_block && is_free));
      const auto known = live.find(reinterpret_cast<char*>(block.address));
      CHECK(block.requested_size == (known == live.end() ? 0 : known->second));
      CHECK(!ledger.tracking() || ledger.find(block.address).value_or(Ledger::Block{}).size == block.requested_size);
      if (!is_free || segment.blocks.size() > 1) {
        (is_free ? counted.inactive_split : counted.allocation).change(segment.small, 1);
        (is_free ? counted.inactive_split_bytes : counted.allocated_bytes).change(segment.small, block.size);
      }
      counted.requested_bytes.change(segment.small, block.requested_size);
      after_free_block = is_free;
      next += block.size;
    }
    CHECK(next == segment.address + segment.size);
  }
  CHECK(counted.allocation.all.current == static_cast<int64_t>(live.size()));

  Statistics reported = allocator.statistics();
  counted.oversize_allocations = reported.oversize_allocations;
  counted.oversize_segments = reported.oversize_segments;
  std::vector<int64_t> expected, found;
  counted.for_each([&](const Stat& stat) { expected.push_back(stat.current); });
  reported.for_each([&](const Stat& stat) {
    CHECK(stat.current == stat.allocated - stat.freed && stat.current <= stat.peak && stat.current >= 0);
    found.push_back(stat.current);
  });
  CHECK(found == expected);
}

// A block's first and last pages carry a pattern that only its owner knows.
void visit_ends(char* block, size_t size, bool write) {
  const size_t length = std::min<size_t>(size, 4096);
  const std::string pattern(length, static_cast<char>(size * 31 + 7));
  for (char* end : {block, block + size - length}) {
    if (write) std::memcpy(end, pattern.data(), length);
    CHECK(std::memcmp(end, pattern.data(), length) == 0);
  }
}

size_t any_size(std::mt19937& random, unsigned bits) { return 1 + random() % (size_t{1} << random() % bits); }

// Real memory, from a system that reclaims whatever it is offered at once.
struct HarshPages : AnonymousPages {
  void offer(void* address, size_t size) override { discard(address, size); }
  bool limits_mappings() override { return is_limited; }

  bool is_limited = false;
};

void random_use_matches_a_model() {
  for (unsigned seed = 0; seed < 3; ++seed) {
    std::mt19937 random(seed);
    HarshPages pages;
    Ledger ledger;
    CachingAllocator allocator(pages, ledger);
    ThreadCache* cache = allocator.add_thread();
    AllocatorSettings settings{.huge_pages = false};
    std::map<char*, size_t> live;
    int64_t requested = 0, peak = 0, failures = 0;
    for (int step = 0; step < 12'000; ++step) {
      const unsigned choice = random() % 1000;
      if (choice < 3) {
        settings.max_split_size = random() % 2 ? 24 * kMiB : SIZE_MAX;
        settings.roundup_divisions.fill(random() % 3 ? 0 : 4);
        settings.limit = random() % 2 ? allocator.usage().reserved + 30 * kMiB : SIZE_MAX;
        settings.collect_above = random() % 2 ? 50 * kMiB : SIZE_MAX;
        settings.spare = random() % 2 ? 4 * kMiB : 64 * kMiB;
        settings.offer_above = random() % 2 ? 0 : SIZE_MAX;
        pages.is_limited = random() % 3 == 0;
        allocator.configure(settings);
      } else if (choice < 6) {
        ledger.set_tracking(!ledger.tracking());
        allocator.report_existing();
      } else if (choice < 8) {
        allocator.empty_cache();
      } else if (choice < 18) {
        check_invariants(allocator, ledger, live);
      } else if (random() % 200 >= live.size()) {
        const size_t size = any_size(random, 27);
        auto* block = static_cast<char*>(allocator.allocate(size, {}, cache));
        failures += block == nullptr;
        CHECK(block != nullptr || settings.limit != SIZE_MAX);
        if (block == nullptr) continue;
        CHECK(live.emplace(block, size).second);
        visit_ends(block, size, true);
        peak = std::max<int64_t>(peak, requested += size);
      } else {
        const auto [block, size] = *std::next(live.begin(), random() % live.size());
        visit_ends(block, size, false);
        CHECK(allocator.release(block, cache) && live.erase(block) == 1);
        requested -= size;
      }
    }
    check_invariants(allocator, ledger, live);
    CHECK(allocator.statistics().requested_bytes.all.peak == peak && allocator.statistics().num_ooms == failures);
  }
}

void threads_pass_blocks_without_harming_them() {
  AnonymousPages pages;
  Ledger ledger;
  CachingAllocator allocator(pages, ledger);
  allocator.configure({.huge_pages = false});
  struct Shelf {
    std::mutex mutex;
    std::pair<char*, size_t> held;
  };
  std::vector<Shelf> shelves(64);
  std::atomic<int> working = 4;
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 4; ++seed) {
    threads.emplace_back([&, seed] {
      std::mt19937 random(seed);
      ThreadCache* cache = allocator.add_thread();
      for (int step = 0; step < 15'000; ++step) {
        const size_t size = any_size(random, 23);
        std::pair mine(static_cast<char*>(allocator.allocate(size, {}, cache)), size);
        visit_ends(mine.first, size, true);
        Shelf& shelf = shelves[random() % shelves.size()];
        std::unique_lock lock(shelf.mutex);
        std::swap(mine, shelf.held);
        lock.unlock();
        if (mine.first == nullptr) continue;
        visit_ends(mine.first, mine.second, false);
        CHECK(allocator.release(mine.first, cache));
      }
      if (seed % 2 == 0) allocator.remove_thread(cache);
      --working;
    });
  }
  for (bool tracking = true; working > 0; tracking = !tracking) {
    ledger.set_tracking(tracking);
    allocator.report_existing();
    tracking ? allocator.empty_cache() : void(allocator.segments());
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  for (std::thread& thread : threads) thread.join();

  std::map<char*, size_t> live;
  for (const Shelf& shelf : shelves) live.insert(shelf.held);
  check_invariants(allocator, ledger, live);
  CHECK(allocator.statistics().allocation.all.allocated == 60'000);
  for (const auto& [block, size] : live) CHECK(allocator.release(block));
  allocator.set_caching(false);
  CHECK(ledger.live().empty() && allocator.usage().reserved == 0);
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
  table.define(5001, 3);
  CHECK(table.find(5001) == table.find(3));
}

void capped_recording_keeps_the_peak_and_the_latest_while_threads_write() {
  const std::filesystem::path folder = std::filesystem::temp_directory_path() / ("capped-" + std::to_string(getpid()));
  std::filesystem::create_directory(folder);
  Ledger ledger;
  ledger.set_tracking(true);
  constexpr uint64_t kCap = 40'000, kPeak = 1 << 30;
  CHECK(ledger.start_recording(1, open(folder.c_str(), O_RDONLY | O_DIRECTORY), kCap, 64) == 0);
  const auto work = [&](uint64_t address) {
    for (int round = 0; round < 3000; ++round) {
      ledger.observe({.address = address, .size = round == 500 ? kPeak : 1, .action = Action::kAlloc});
      ledger.observe({.address = address, .action = Action::kFree});
    }
  };
  std::thread other(work, 64);
  work(128);
  other.join();
  const Ledger::RecordingResult result = ledger.stop_recording(1);
  CHECK(result.events == 12'000 && result.error == 0);

  uint64_t bytes = 0;
  bool has_peak = false;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    bytes += entry.file_size();
    std::ifstream file(entry.path(), std::ios::binary);
    file.seekg(320);
    for (Event event; file.read(reinterpret_cast<char*>(&event), sizeof event);) has_peak |= event.size == kPeak;
  }
  CHECK(has_peak && bytes <= kCap && std::filesystem::exists(folder / "events-000187.npy"));
  std::filesystem::remove_all(folder);
}

// A recording of numbered events, in a folder of its own.
struct Recording {
  static constexpr size_t kChunkEvents = 1000;

  Recording() {
    std::filesystem::create_directory(folder);
    ledger.set_tracking(true);
  }
  ~Recording() { std::filesystem::remove_all(folder); }

  void start() {
    const int descriptor = open(folder.c_str(), O_RDONLY | O_DIRECTORY);
    CHECK(ledger.start_recording(1, descriptor, UINT64_MAX, kChunkEvents) == 0);
    close(descriptor);
  }

  void add(uint64_t count) {
    while (count-- > 0) ledger.observe({.size = added++, .action = Action::kStep});
  }

  // Returns how many events the files hold, having checked that they are the first ones, in order.
  uint64_t count_in_files() const {
    uint64_t count = 0;
    for (unsigned chunk = 0;; ++chunk) {
      char name[32];
      std::snprintf(name, sizeof name, "events-%06u.npy", chunk);
      std::ifstream file(folder / name, std::ios::binary);
      if (!file.seekg(ChunkFiles::kHeaderBytes)) return count;
      for (Event event; file.read(reinterpret_cast<char*>(&event), sizeof event) && event.action != Action{};) {
        CHECK(event.size == count++);
      }
    }
  }

  void expect_end(uint64_t events, int error) {
    const Ledger::RecordingResult result = ledger.stop_recording(1);
    CHECK(result.events == events && result.error == error && count_in_files() == events);
  }

  const std::filesystem::path folder = std::filesystem::temp_directory_path() / ("events-" + std::to_string(getpid()));
  Ledger ledger;
  uint64_t added = 0;
};

// Holds up the next call of a file function until `resume`. If the check itself waits for that call, it never ends,
// and the alarm in main() fails it.
struct Stall {
  explicit Stall(std::string_view function) {
    file_hook = [this, function](std::string_view called) {
      if (called != function || has_begun.exchange(true)) return 0;
      begun.set_value();
      return outcome.get_future().get();
    };
  }
  void wait_until_begun() { begun.get_future().wait(); }
  void resume(int error = 0) { outcome.set_value(error); }

  std::atomic<bool> has_begun = false;
  std::promise<void> begun;
  std::promise<int> outcome;
};

void stalled_folder_holds_up_no_event_and_loses_none() {
  for (const char* function : {"posix_fallocate", "renameat"}) {
    file_hook = nullptr;
    Recording recording;
    recording.start();
    Stall stall(function);
    recording.add(7300);
    stall.wait_until_begun();
    CHECK(recording.count_in_files() == 1000 && recording.ledger.progress(1).error == 0);
    stall.resume();
    // Nothing more is appended, and yet the files catch up. They are counted by name, since their rows are changing.
    while (!std::filesystem::exists(recording.folder / "events-000007.npy")) std::this_thread::yield();
    recording.add(20'000);
    recording.expect_end(27'300, 0);
  }
}

void folder_is_never_used_under_the_ledgers_lock() {
  Recording recording;
  for (uint64_t block = 1; block <= 2500; ++block) {
    recording.ledger.observe({.address = block, .size = recording.added++, .action = Action::kAlloc});
  }
  std::atomic<int> calls = 0;
  file_hook = [&](std::string_view) {
    recording.ledger.find(1);  // This never returns if the lock's holder is making the call, or is waiting for it.
    ++calls;
    return 0;
  };
  recording.start();
  recording.add(2500);
  CHECK(recording.ledger.stop_recording(1).events == 5000 && calls >= 10);
}

void folder_that_stays_stalled_ends_the_recording_with_an_error() {
  Recording recording;
  recording.start();
  Stall stall("renameat");
  recording.add(1000 + EventFile::kMostWaiting);
  CHECK(recording.ledger.progress(1).error == 0);
  recording.add(5);
  CHECK(recording.ledger.progress(1).error == ENOBUFS);
  stall.resume();
  recording.add(5);
  recording.expect_end(1000 + EventFile::kMostWaiting, ENOBUFS);
}

void failed_chunk_is_an_error_only_if_it_was_needed() {
  for (const uint64_t events : {1000, 1001, 5000}) {
    file_hook = nullptr;
    Recording recording;
    recording.start();
    Stall stall("posix_fallocate");
    recording.add(events);
    stall.resume(ENOSPC);
    recording.expect_end(1000, events == 1000 ? 0 : ENOSPC);
  }
}

void fork_does_not_wait_for_a_stalled_folder() {
  Recording recording;
  recording.start();
  Stall stall("renameat");
  recording.add(600);
  stall.wait_until_begun();
  recording.ledger.before_fork();
  const pid_t child = fork();
  if (child == 0) {
    recording.ledger.after_fork_in_child();
    recording.add(3000);
    _exit(recording.ledger.stop_recording(1).events != 0);
  }
  recording.ledger.after_fork_in_parent();
  int status = -1;
  CHECK(waitpid(child, &status, 0) == child && status == 0 && recording.count_in_files() == 600);
  stall.resume();
  recording.expect_end(600, 0);
}

void descriptors_taken_over_while_a_chunk_is_made_are_left_alone() {
  Recording recording;
  recording.start();
  const std::filesystem::path jobs_file = recording.folder / "the job's";
  std::vector<int> taken;
  std::atomic<int> calls = 0;
  // Between two calls on the folder, a file of the job's takes over every number that the recording has open.
  file_hook = [&](std::string_view) {
    if (calls++ != 0) return 0;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      if (std::filesystem::read_symlink(entry).string().starts_with(
              std::filesystem::canonical(recording.folder).string())) {
        taken.push_back(std::stoi(entry.path().filename()));
      }
    }
    const int file = open(jobs_file.c_str(), O_RDWR | O_CREAT, 0666);
    for (const int number : taken) CHECK(number > 256 && dup2(file, number) == number);
    return EBADF;
  };
  recording.add(3300);
  recording.expect_end(3300, 0);
  CHECK(taken.size() == 2 && std::filesystem::file_size(jobs_file) == 0);
  for (const int number : taken) CHECK(close(number) == 0);
}

// For the Python side to read back: every field differs, and the chunks are small.
void write_events(const char* folder) {
  EventFile file(open(folder, O_RDONLY | O_DIRECTORY), UINT64_MAX, 4);
  for (uint64_t row = 0; row < 10; ++row) file.append({row, 1, 2, 3, {4, 5, 6}, -7, 8, Action::kClaim});
  file.finish();
  CHECK(file.error() == 0 && file.written() == 10);
}

void thread_that_overtakes_another_leaves_it_its_nodes() {
  const auto table = std::make_unique<NodeTable>();
  const uint64_t slower = NodeTable::key_of(1, 0), same_slot = (slower - NodeTable::key_of(2, 0)) % (1 << 18);
  const uint64_t faster = NodeTable::key_of(2, same_slot);
  for (uint64_t node = 0; node < 1000; ++node) table->put(slower + node, node);
  for (uint64_t node = 0; node < 1000; ++node) table->put(faster + node, 5000 + node);
  for (uint64_t node = 0; node < 1000; ++node) {
    CHECK(table->find(slower + node) == node && table->find(faster + node) == 5000 + node);
  }
  CHECK(!table->find(slower + 1000));
}

// Returns the marks, of 4,096 that are this far apart, at which a sample of this cost is taken.
std::set<uint64_t> sampled_marks(uint64_t cost_ns, uint64_t step_ns) {
  const auto schedule = std::make_unique<SampleSchedule>();
  std::set<uint64_t> sampled;
  for (uint64_t now_ns = step_ns; now_ns <= 4096 * step_ns; now_ns += step_ns) {
    const uint64_t number = schedule->count(1);
    if (!schedule->request_if_due(number, now_ns)) continue;
    sampled.insert(number);
    schedule->charge(cost_ns, now_ns);
  }
  return sampled;
}

void samples_thin_out_and_costly_ones_stay_spread() {
  const std::set<uint64_t> cheap = sampled_marks(0, 1'000'000), costly = sampled_marks(40'000'000, 1000);
  const std::set<uint64_t> quick = sampled_marks(0, 1000);
  for (uint64_t mark = 1; mark < 32; ++mark) CHECK(cheap.contains(mark) && (mark > 7 || costly.contains(mark)));
  for (uint64_t mark = 2048; mark <= 4096; ++mark) {
    CHECK(quick.contains(mark) == (mark % 512 == 0));
    CHECK(cheap.contains(mark) == (mark % 128 == 0) && costly.contains(mark) == (mark % 512 == 0));
  }
  CHECK(cheap.size() < 256 && costly.size() < 64);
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
      NAMED(cache_is_bounded_while_small_blocks_pin_large_segments),
      NAMED(cut_leaves_a_segment_on_each_side),
      NAMED(very_large_block_keeps_its_pages_only_once_its_size_recurs),
      NAMED(idle_pages_past_a_share_are_offered_once),
      NAMED(limit_on_mappings_leaves_only_the_spare),
      NAMED(repeated_step_stops_mapping),
      NAMED(failure_empties_the_cache_and_retries),
      NAMED(limit_empties_the_cache_then_takes_the_smallest_segment_then_fails),
      NAMED(oversize_blocks_are_kept_whole_for_requests_near_their_size),
      NAMED(random_use_matches_a_model),
      NAMED(threads_pass_blocks_without_harming_them),
      NAMED(clock_follows_the_real_one_from_any_counter),
      NAMED(samples_thin_out_and_costly_ones_stay_spread),
      NAMED(thread_that_overtakes_another_leaves_it_its_nodes),
      NAMED(id_table_finds_what_was_defined),
      NAMED(capped_recording_keeps_the_peak_and_the_latest_while_threads_write),
      NAMED(stalled_folder_holds_up_no_event_and_loses_none),
      NAMED(folder_is_never_used_under_the_ledgers_lock),
      NAMED(folder_that_stays_stalled_ends_the_recording_with_an_error),
      NAMED(failed_chunk_is_an_error_only_if_it_was_needed),
      NAMED(fork_does_not_wait_for_a_stalled_folder),
      NAMED(descriptors_taken_over_while_a_chunk_is_made_are_left_alone),
      NAMED(ledger_unmaps_parts_of_segments),
      NAMED(ledger_drops_a_reading_that_events_overtook),
  };
  alarm(600);  // A check that deadlocks fails, instead of holding up the suite for ever.
  if (count == 3) {
    write_events(arguments[2]);
  } else {
    checks.at(arguments[1])();
  }
}
