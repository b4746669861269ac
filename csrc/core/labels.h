// Where the calling thread is in compiled code, and the texts behind the ids that stock CUDA snapshots must show.
#pragma once

#include <cstdint>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

namespace inductor_mem {

// Plain integers, so that it can still be read while the thread's other thread-locals are being destroyed.
struct Position {
  uint32_t site = 0;
  // Contexts come in pairs: an id for running, and the next one for compiling.
  uint32_t running_context = 0;
  bool compiling = false;

  uint32_t context() const { return running_context == 0 ? 0 : running_context + compiling; }
};

// The top of the thread's compile-context stack. Whoever replaces it keeps the one beneath, and puts it back.
inline thread_local Position current_position;

// Locking: every method takes the table's own lock, and calls nothing outside.
class LabelTexts {
 public:
  void define_context(uint32_t id, std::string text) {
    std::lock_guard lock(mutex_);
    if (contexts_.size() <= id) contexts_.resize(id + 1);
    contexts_[id] = std::move(text);
  }

  // Metadata written inside compiled code, which extends the thread's own or replaces it.
  void define_site_metadata(uint32_t site, std::string text, bool replaces) {
    std::lock_guard lock(mutex_);
    site_metadata_[site] = {std::move(text), replaces};
  }

  // Writes what is known of the position over the two strings, and leaves the rest alone.
  void describe(const Position& position, std::string& context, std::string& metadata) {
    if (position.context() == 0) return;
    std::lock_guard lock(mutex_);
    if (position.context() < contexts_.size() && !contexts_[position.context()].empty()) {
      context = contexts_[position.context()];
    }
    const auto found = site_metadata_.find(position.site);
    if (found == site_metadata_.end()) return;
    if (found->second.replaces) metadata.clear();
    if (!metadata.empty()) metadata += '/';
    metadata += found->second.text;
  }

  void before_fork() { mutex_.lock(); }
  void after_fork() { mutex_.unlock(); }

 private:
  struct SiteMetadata {
    std::string text;
    bool replaces = false;
  };

  std::mutex mutex_;
  std::vector<std::string> contexts_;
  std::unordered_map<uint32_t, SiteMetadata> site_metadata_;
};

}  // namespace inductor_mem
