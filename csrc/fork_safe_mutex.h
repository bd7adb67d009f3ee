#pragma once

#include <pthread.h>

#include <mutex>

namespace mps_ops {

// The one mutex of `Owner`. It is held across fork(), so that a child never inherits it from a
// thread that the child does not have. Never take the GIL, or another of these, under it.
template <typename Owner>
std::mutex& fork_safe_mutex() {
  static std::mutex* const mutex = [] {
    const auto lock = [] {
      fork_safe_mutex<Owner>().lock();
    };
    const auto unlock = [] {
      fork_safe_mutex<Owner>().unlock();
    };
    pthread_atfork(lock, unlock, unlock);
    return new std::mutex;  // outlives static destructors, as other threads may
  }();
  return *mutex;
}

}  // namespace mps_ops
