// The lanes of a simdgroup take turns: each runs until it must wait for the others, and the last
// one completes the operation. A simdgroup runs alone like this until its next threadgroup barrier.
#include "executor.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "checker.h"
#include "fiber.h"

namespace sim {
namespace {

using LaneMask = uint32_t;
constexpr LaneMask kAllLanes = ~LaneMask(0);
using Row = float __attribute__((vector_size(32), may_alias));

enum class Wait { kProduct, kMatrixAccess, kExchange, kSimdgroupBarrier, kThreadgroupBarrier };

enum Matrix { kA, kB, kC, kProduct };

struct Simdgroup;

struct alignas(64) Thread {
  Fiber fiber;
  Thread* next;  // null for the last lane to run
  Simdgroup* simdgroup;
  float* cell;  // where its two elements lie in Simdgroup::matrices[0]
  msl::Site site;
  Wait wait;
  unsigned index;
  bool orders_memory;
};

struct Simdgroup {
  alignas(64) float matrices[4][64];
  msl::Message sent[kLanes];
  msl::Message delivered[kLanes];
  uint64_t waits[kLanes];  // each lane's Wait and Site, hashed so that they compare quickly
  Thread* threads;
  LaneMask alive;
  LaneMask linked;       // by Thread::next
  LaneMask reached_end;  // unlike those that returned early, these skip what the others wait for
  LaneMask exchanging;
};

constexpr size_t kStackSpacing = 256 * 1024;
constexpr size_t kGuardBytes = 64 * 1024;

struct State {
  const Launch* launch;
  char* stacks;
  msl::ThreadIds group;  // the fields that its threads share
  unsigned groups_run;
  Thread* running;
  Fiber scheduler;
  std::string failure;
  Thread threads[kMaxThreads];
  Simdgroup simdgroups[kMaxThreads / kLanes];
} state;

std::string describe(const msl::Site& site) {
  return join(site.file, ":", site.line);
}

uint64_t& wait_hash(const Thread& thread) {
  return thread.simdgroup->waits[thread.index % kLanes];
}

bool all_wait_together(const Simdgroup& simdgroup) {
  uint64_t differences = LaneMask(~simdgroup.alive);
#pragma GCC unroll 32
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    differences |= simdgroup.waits[lane] ^ simdgroup.waits[0];
  }
  return differences == 0;
}

void multiply(Simdgroup& simdgroup) {
  const Row* b = reinterpret_cast<const Row*>(simdgroup.matrices[kB]);
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    Row sum = reinterpret_cast<const Row*>(simdgroup.matrices[kC])[row];
#pragma GCC unroll 8
    for (int k = 0; k < 8; ++k) {
      sum += simdgroup.matrices[kA][8 * row + k] * b[k];
    }
    reinterpret_cast<Row*>(simdgroup.matrices[kProduct])[row] = sum;
  }
}

// Where lanes have parted, the earliest line goes first: a GPU finishes a branch, then rejoins.
const Thread* first_to_resume(const Simdgroup& simdgroup) {
  const Thread* first = nullptr;
  for (LaneMask rest = simdgroup.alive; rest != 0; rest &= rest - 1) {
    const Thread& thread = simdgroup.threads[std::countr_zero(rest)];
    if (thread.wait != Wait::kThreadgroupBarrier &&
        (first == nullptr || thread.site.line < first->site.line)) {
      first = &thread;
    }
  }
  return first;
}

// The lanes that wait with the leader, if they may go on without the rest.
[[gnu::noinline]] LaneMask companions(const Simdgroup& simdgroup, const Thread& leader) {
  LaneMask together = 0;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    together |= LaneMask(simdgroup.waits[lane] == wait_hash(leader)) << lane;
  }
  together &= simdgroup.alive;

  const bool is_matrix = leader.wait == Wait::kProduct || leader.wait == Wait::kMatrixAccess;
  const LaneMask expected = is_matrix ? kAllLanes : simdgroup.alive | simdgroup.reached_end;
  // torch's own reductions leave lanes out on purpose, which Metal allows.
  const bool is_lenient =
      !state.launch->kernel->checked || !std::strcmp(leader.site.file, "<c10/metal>");
  if (together != expected && (is_matrix || !is_lenient)) {
    abandon_launch(join("lane ", std::countr_zero(expected & ~together), " of simdgroup ",
                        leader.index / kLanes, " skips the simdgroup call at ",
                        describe(leader.site)));
  }
  return together;
}

// Lines these lanes up to run, and returns the first.
Thread* line_up(Simdgroup& simdgroup, LaneMask lanes) {
  if (simdgroup.linked != lanes) {
    simdgroup.linked = lanes;
    Thread* next = nullptr;
    for (int lane = kLanes - 1; lane >= 0; --lane) {
      if (lanes >> lane & 1) {
        simdgroup.threads[lane].next = next;
        next = &simdgroup.threads[lane];
      }
    }
  }
  return &simdgroup.threads[std::countr_zero(lanes)];
}

// Every live lane waits. Completes one operation and returns the lane to resume, unless they all
// wait for the threadgroup.
[[gnu::noinline]] Thread* resolve(Simdgroup& simdgroup) {
  const bool is_uniform = all_wait_together(simdgroup);
  const Thread* leader = is_uniform ? simdgroup.threads : first_to_resume(simdgroup);
  if (leader == nullptr || leader->wait == Wait::kThreadgroupBarrier) {
    return nullptr;
  }
  const LaneMask together = is_uniform ? kAllLanes : companions(simdgroup, *leader);

  if (leader->wait == Wait::kProduct) {
    multiply(simdgroup);
  } else if (leader->wait == Wait::kExchange) {
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      simdgroup.delivered[lane] = together >> lane & 1 ? simdgroup.sent[lane] : msl::Message{};
    }
    simdgroup.exchanging = together;
  }
  const bool is_barrier = leader->wait == Wait::kSimdgroupBarrier;
  checker::simdgroup_synchronized(leader->index / kLanes, is_barrier && leader->orders_memory);
  return line_up(simdgroup, together);
}

[[gnu::always_inline]] inline void pass_control(Thread& self) {
  Thread* next = self.next;
  if (next == nullptr) [[unlikely]] {
    next = resolve(*self.simdgroup);
    if (next == &self) {
      return;
    }
  }
  state.running = next;
  self.fiber.switch_to(next != nullptr ? next->fiber : state.scheduler);
}

[[gnu::always_inline]] inline void wait_for(Thread& self, Wait wait, msl::Site site) {
  self.wait = wait;
  self.site = site;
  wait_hash(self) = uintptr_t(site.file) + (uint64_t(site.line) << 40) + (uint64_t(wait) << 60);
  pass_control(self);
}

LaneMask lane_bit(const Thread& thread) {
  return LaneMask(1) << thread.index % kLanes;
}

void thread_main() {
  Thread& self = *state.running;
  // On this stack, where the checker lets the kernel read.
  void* buffers[kMaxBuffers];
  for (const BufferParameter& parameter : state.launch->kernel->parameters) {
    const auto& binding = state.launch->bindings[parameter.slot];
    buffers[parameter.slot] = binding ? binding->address : nullptr;
  }
  msl::ThreadIds ids = state.group;
  const msl::Triple size = ids.threads_per_threadgroup;
  const msl::Triple local = {self.index % size.x, self.index / size.x % size.y,
                             self.index / (size.x * size.y)};
  ids.thread_position_in_threadgroup = local;
  ids.thread_position_in_grid.x += local.x;
  ids.thread_position_in_grid.y += local.y;
  ids.thread_position_in_grid.z += local.z;
  ids.thread_index_in_threadgroup = self.index;
  ids.thread_index_in_simdgroup = self.index % kLanes;
  ids.simdgroup_index_in_threadgroup = self.index / kLanes;

  state.launch->kernel->entry(buffers, ids);

  self.simdgroup->alive &= ~lane_bit(self);
  pass_control(self);
  __builtin_unreachable();
}

void start_threads(unsigned count) {
  for (unsigned index = 0; index < count; ++index) {
    Thread& thread = state.threads[index];
    Simdgroup& simdgroup = state.simdgroups[index / kLanes];
    const unsigned lane = index % kLanes;
    thread.simdgroup = &simdgroup;
    thread.index = index;
    thread.cell = simdgroup.matrices[0] + 8 * msl::fragment_row(lane) + msl::fragment_column(lane);
    // Staggered, to keep the tops of a simdgroup's stacks out of one cache set.
    const size_t bytes = kStackSpacing - kGuardBytes - 1088 * lane;
    thread.fiber.prepare(state.stacks + index * kStackSpacing + kGuardBytes, bytes, thread_main);
    if (lane == 0) {
      simdgroup.threads = &thread;
      simdgroup.alive = 0;
      simdgroup.linked = 0;
      simdgroup.reached_end = 0;
    }
    simdgroup.alive |= lane_bit(thread);
  }
}

// Returns one of the threads that wait at a barrier; null once all have ended.
const Thread* run_to_barrier(unsigned simdgroups) {
  const Thread* waiting = nullptr;
  for (unsigned i = 0; i < simdgroups && state.failure.empty(); ++i) {
    Simdgroup& simdgroup = state.simdgroups[i];
    if (simdgroup.alive != 0) {
      state.running = line_up(simdgroup, simdgroup.alive);
      state.scheduler.switch_to(state.running->fiber);
    }
    if (simdgroup.alive != 0) {
      waiting = &simdgroup.threads[std::countr_zero(simdgroup.alive)];
    }
  }
  return state.failure.empty() ? waiting : nullptr;
}

void check_barrier(const Thread& waiting, unsigned count) {
  for (unsigned index = 0; index < count && state.failure.empty(); ++index) {
    const Thread& thread = state.threads[index];
    const bool is_alive = thread.simdgroup->alive & lane_bit(thread);
    const bool reached_end = thread.simdgroup->reached_end & lane_bit(thread);
    if (reached_end || (is_alive && wait_hash(thread) != wait_hash(waiting))) {
      state.failure = join("thread ", index, " skips the barrier at ", describe(waiting.site));
    }
  }
}

void run_threadgroup() {
  const msl::Triple size = state.group.threads_per_threadgroup;
  const unsigned count = size.x * size.y * size.z;
  state.group.simdgroups_per_threadgroup = (count + kLanes - 1) / kLanes;
  ++state.groups_run;
  start_threads(count);
  checker::threadgroup_started();
  while (const Thread* waiting = run_to_barrier(state.group.simdgroups_per_threadgroup)) {
    if (state.launch->kernel->checked) {
      check_barrier(*waiting, count);
    }
    checker::threadgroup_synchronized(waiting->orders_memory);
  }
}

void reserve_stacks() {
  state.stacks = reserve_addresses(kMaxThreads * kStackSpacing);
  for (unsigned index = 0; index < kMaxThreads; ++index) {
    mprotect(state.stacks + index * kStackSpacing, kGuardBytes, PROT_NONE);
  }
}

msl::Triple to_triple(const Extent& extent) {
  return {unsigned(extent[0]), unsigned(extent[1]), unsigned(extent[2])};
}

}  // namespace

void execute(const Launch& launch) {
  if (state.stacks == nullptr) {
    reserve_stacks();
  }
  state.launch = &launch;
  state.failure.clear();
  checker::launch_started(launch);
  for (const ThreadgroupArray& array : launch.kernel->arrays) {
    std::memset(array.address, 0xff, array.bytes);  // NaN in every float type
  }

  const Extent& full = launch.group_size;
  Extent groups;
  for (int axis = 0; axis < 3; ++axis) {
    groups[axis] = (launch.threads[axis] + full[axis] - 1) / full[axis];
  }
  msl::ThreadIds& ids = state.group;
  ids.threads_per_grid = to_triple(launch.threads);
  ids.threadgroups_per_grid = to_triple(groups);
  ids.dispatch_threads_per_threadgroup = to_triple(full);
  ids.dispatch_simdgroups_per_threadgroup = (full[0] * full[1] * full[2] + kLanes - 1) / kLanes;
  ids.threads_per_simdgroup = kLanes;
  ids.thread_execution_width = kLanes;

  for (uint64_t index = 0; index < groups[0] * groups[1] * groups[2]; ++index) {
    const Extent position = {index % groups[0], index / groups[0] % groups[1],
                             index / (groups[0] * groups[1])};
    Extent first;
    Extent size;  // smaller at the grid's far edges, as with dispatchThreads
    for (int axis = 0; axis < 3; ++axis) {
      first[axis] = position[axis] * full[axis];
      size[axis] = std::min(full[axis], launch.threads[axis] - first[axis]);
    }
    ids.threadgroup_position_in_grid = to_triple(position);
    ids.thread_position_in_grid = to_triple(first);
    ids.threads_per_threadgroup = to_triple(size);
    run_threadgroup();
    if (!state.failure.empty()) {
      throw std::runtime_error(join("kernel ", launch.kernel->name, ", threadgroup (", position[0],
                                    ", ", position[1], ", ", position[2], "): ", state.failure));
    }
  }
}

unsigned running_thread() {
  return state.running->index;
}

bool is_on_a_stack(const void* address) {
  return uintptr_t(address) - uintptr_t(state.stacks) < kMaxThreads * kStackSpacing;
}

void abandon_launch(std::string reason) {
  state.failure = std::move(reason);
  state.running->fiber.switch_to(state.scheduler);
  __builtin_unreachable();
}

}  // namespace sim

using sim::state;
using sim::Wait;

unsigned msl_lane() {
  return state.running->index % sim::kLanes;
}

void msl_threadgroup_barrier(bool orders_memory, msl::Site site) {
  state.running->orders_memory = orders_memory;
  sim::wait_for(*state.running, Wait::kThreadgroupBarrier, site);
}

void msl_simdgroup_barrier(bool orders_memory, msl::Site site) {
  state.running->orders_memory = orders_memory;
  sim::wait_for(*state.running, Wait::kSimdgroupBarrier, site);
}

void msl_require_all_lanes(msl::Site site) {
  sim::wait_for(*state.running, Wait::kMatrixAccess, site);
}

msl::PackedPair msl_multiply_accumulate(msl::PackedPair a, msl::PackedPair b, msl::PackedPair c,
                                        msl::Site site) {
  sim::Thread& self = *state.running;
  float* const cell = self.cell;
  std::memcpy(cell + 64 * sim::kA, &a, sizeof(a));
  std::memcpy(cell + 64 * sim::kB, &b, sizeof(b));
  std::memcpy(cell + 64 * sim::kC, &c, sizeof(c));
  sim::wait_for(self, Wait::kProduct, site);
  std::memcpy(&c, cell + 64 * sim::kProduct, sizeof(c));
  return c;
}

unsigned msl_exchange(msl::Message mine, msl::Site site) {
  sim::Simdgroup& simdgroup = *state.running->simdgroup;
  simdgroup.sent[state.running->index % sim::kLanes] = mine;
  sim::wait_for(*state.running, Wait::kExchange, site);
  return simdgroup.exchanging;
}

msl::Message msl_message_from(unsigned lane) {
  return state.running->simdgroup->delivered[lane];
}

void msl_reached_end() {
  state.running->simdgroup->reached_end |= sim::lane_bit(*state.running);
}

msl::GroupFacts msl_group_facts() {
  return {state.running->index, state.groups_run};
}

void msl_fail(const char* reason, msl::Site site) {
  sim::abandon_launch(sim::join(reason, ", at ", sim::describe(site)));
}

// Unlike a barrier, an MPP operation does not excuse the threads that have returned.
void msl_enter_scope(unsigned simdgroups, msl::Site site) {
  if (simdgroups == 1) {
    return msl_require_all_lanes(site);
  }
  if (simdgroups != state.group.simdgroups_per_threadgroup) {
    msl_fail("execution_simdgroups differs from the launch", site);
  }
  msl_threadgroup_barrier(false, site);
  for (unsigned i = 0; i < simdgroups; ++i) {
    if (state.simdgroups[i].alive != sim::kAllLanes) {
      msl_fail("not every thread reaches the MPP operation", site);
    }
  }
  msl_threadgroup_barrier(false, site);
}

unsigned msl_compare_and_swap(const volatile void* address, unsigned expected, unsigned desired) {
  unsigned* word = static_cast<unsigned*>(const_cast<void*>(address));
  if (state.launch->kernel->checked) {
    sim::checker::atomic_access(word);
  }
  const unsigned found = *word;
  if (found == expected) {
    *word = desired;
  }
  return found;
}
