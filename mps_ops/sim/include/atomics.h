// 32-bit atomics, all built on the backend's compare-and-swap.
#pragma once

#include "scalars.h"

namespace metal {

enum memory_order { memory_order_relaxed };

template <typename T>
struct atomic {
  T value;
};
using atomic_int = atomic<int>;
using atomic_uint = atomic<uint>;
using atomic_float = atomic<float>;
using atomic_bool = atomic<bool>;

}  // namespace metal

namespace msl {

template <typename Atomic>
using AtomicValue = decltype(Plain<Atomic>::value);

// Returns the old value.
template <typename Atomic, typename Update>
METAL_FUNC AtomicValue<Atomic> update_atomically(Atomic* object, Update update) {
  using T = AtomicValue<Atomic>;
  static_assert(sizeof(T) == 4, "the simulator knows 32-bit atomics only");
  for (uint guess = 0;;) {
    const uint desired = as_type<uint>(T(update(as_type<T>(guess))));
    const uint found = compare_and_swap((const volatile void*)object, guess, desired);
    if (found == guess) {
      return as_type<T>(found);
    }
    guess = found;
  }
}

}  // namespace msl

namespace metal {

#define MSL_ATOMIC(name, ...)                                                                \
  template <typename Atomic>                                                                 \
  METAL_FUNC msl::AtomicValue<Atomic> name(Atomic* object, msl::AtomicValue<Atomic> operand, \
                                           memory_order) {                                   \
    return msl::update_atomically(object, [operand](auto old) { return __VA_ARGS__; });      \
  }
MSL_ATOMIC(atomic_store_explicit, operand)
MSL_ATOMIC(atomic_exchange_explicit, operand)
MSL_ATOMIC(atomic_fetch_add_explicit, old + operand)
MSL_ATOMIC(atomic_fetch_sub_explicit, old - operand)
MSL_ATOMIC(atomic_fetch_and_explicit, old& operand)
MSL_ATOMIC(atomic_fetch_or_explicit, old | operand)
MSL_ATOMIC(atomic_fetch_xor_explicit, old ^ operand)
MSL_ATOMIC(atomic_fetch_min_explicit, operand < old ? operand : old)
MSL_ATOMIC(atomic_fetch_max_explicit, operand > old ? operand : old)
#undef MSL_ATOMIC

template <typename Atomic>
METAL_FUNC msl::AtomicValue<Atomic> atomic_load_explicit(Atomic* object, memory_order) {
  return msl::update_atomically(object, [](auto old) { return old; });
}

template <typename Atomic>
METAL_FUNC bool atomic_compare_exchange_weak_explicit(Atomic* object,
                                                      msl::AtomicValue<Atomic>* expected,
                                                      msl::AtomicValue<Atomic> desired,
                                                      memory_order, memory_order) {
  const uint guess = as_type<uint>(*expected);
  const uint found =
      msl::compare_and_swap((const volatile void*)object, guess, as_type<uint>(desired));
  *expected = as_type<msl::AtomicValue<Atomic>>(found);
  return found == guess;
}

}  // namespace metal
