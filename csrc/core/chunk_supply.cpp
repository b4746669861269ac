#include "core/chunk_supply.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <thread>

namespace inductor_mem {

ChunkSupply::ChunkSupply(int folder_fd, size_t chunk_events) : files_(folder_fd, chunk_events) {
  error_ = files_.add_chunk();
  if (error_ == 0) empty_rows_.push_back(files_.latest_rows());
}

ChunkSupply::~ChunkSupply() {
  Lock lock(mutex_);
  helper_ended_.wait(lock, [&] { return !helper_is_running_; });
}

void ChunkSupply::order(Order order) {
  Lock lock(mutex_);
  if (order_error_ != 0) return;
  orders_.push_back(std::move(order));
  start_helper();
}

std::span<Event> ChunkSupply::take_rows_or_keep(const Event& event, size_t most_waiting) {
  Lock lock(mutex_);
  // Rows are filled strictly in order, because a reader takes an empty one for the end.
  if (error() == 0 && !empty_rows_.empty() && waiting_.empty() && !helper_is_writing_rows_) {
    const std::span<Event> rows = empty_rows_.front();
    empty_rows_.pop_front();
    return rows;
  }
  if (error() == 0 && waiting_.size() >= most_waiting) error_ = ENOBUFS;
  if (error() == 0 && order_error_ != 0 && empty_rows_.empty()) error_ = order_error_;
  try {
    if (error() == 0) waiting_.push_back(event);
  } catch (const std::bad_alloc&) {
    error_ = ENOMEM;
  }
  dropped_ += error() != 0;
  start_helper();
  return {};
}

uint64_t ChunkSupply::finish(uint64_t appended) {
  Lock lock(mutex_);
  helper_ended_.wait(lock, [&] { return !helper_is_running_; });
  work(lock);  // There is some left if no helper could be started.
  const uint64_t written = appended - dropped_;
  lock.unlock();
  files_.trim(written);
  return written;
}

void ChunkSupply::start_helper() {
  if (helper_is_running_ || (orders_.empty() && waiting_.empty())) return;
  try {
    std::thread([this] {
      Lock lock(mutex_);
      work(lock);
      helper_is_running_ = false;
      helper_ended_.notify_all();
    }).detach();
    helper_is_running_ = true;
  } catch (const std::exception&) {
    // The system has no thread to give. The work stays queued, and the next event that has to wait tries again.
  }
}

// Waiting events come before orders, so that no chunk is made until the one two before it is full.
void ChunkSupply::work(Lock& lock) {
  while (true) {
    if (!waiting_.empty() && !empty_rows_.empty()) {
      write_some_waiting(lock);
    } else if (order_error_ != 0) {
      return drop_waiting();
    } else if (!orders_.empty()) {
      Order order = std::move(orders_.front());
      orders_.pop_front();
      lock.unlock();
      int error;
      try {
        error = carry_out(std::move(order));
        lock.lock();
        if (error == 0) empty_rows_.push_back(files_.latest_rows());
      } catch (const std::bad_alloc&) {
        error = ENOMEM;
        if (!lock) lock.lock();
      }
      order_error_ = error;
    } else {
      return;
    }
  }
}

void ChunkSupply::write_some_waiting(Lock& lock) {
  std::array<Event, 256> batch;
  const size_t count = std::min({batch.size(), waiting_.size(), empty_rows_.front().size()});
  std::copy_n(waiting_.begin(), count, batch.begin());
  waiting_.erase(waiting_.begin(), waiting_.begin() + count);
  Event* const rows = empty_rows_.front().data();
  empty_rows_.front() = empty_rows_.front().subspan(count);
  if (empty_rows_.front().empty()) empty_rows_.pop_front();

  helper_is_writing_rows_ = true;
  lock.unlock();
  for (size_t index = 0; index < count; ++index) write_row(rows[index], batch[index]);
  lock.lock();
  helper_is_writing_rows_ = false;
}

int ChunkSupply::carry_out(Order order) {
  if (const int error = order.state ? files_.write_state(*order.state) : 0) return error;
  for (const Retention::Part& part : order.surplus) files_.remove(part);
  return files_.add_chunk();
}

void ChunkSupply::drop_waiting() {
  if (!waiting_.empty()) error_ = order_error_;
  dropped_ += waiting_.size();
  waiting_.clear();
  orders_.clear();
}

}  // namespace inductor_mem
