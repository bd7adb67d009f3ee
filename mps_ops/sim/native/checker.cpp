#include "checker.h"

#include <algorithm>

#include "executor.h"

namespace sim::checker {
namespace {

// Advances at every synchronisation. An access is before one if its time is smaller.
using Time = uint64_t;

struct Synchronization {
  Time execution = 0;
  Time memory = 0;
};

// The history of one byte of threadgroup memory.
struct Cell {
  Time written = 0;
  Time read = 0;
  uint16_t writer = 0;
  uint16_t reader = 0;  // the latest
  bool other_lanes_read = false;
  bool other_simdgroups_read = false;
};

struct Buffer {
  const char* begin;
  size_t bytes;
  const BufferParameter* parameter;
  int64_t element_bytes;
  std::vector<bool> is_element;  // empty if the tensor has no gaps

  bool holds(const char* address, size_t size) const {
    const size_t offset = address - begin;
    if (offset >= bytes || size > bytes - offset) {
      return false;
    }
    for (size_t byte = 0; byte < size && !is_element.empty(); byte += element_bytes) {
      if (!is_element[(offset + byte) / element_bytes]) {
        return false;
      }
    }
    return true;
  }
};

struct State {
  const Kernel* kernel;
  const char* region;
  std::vector<Buffer> buffers;
  std::vector<Cell> cells[ThreadgroupRegion::kMaxArrays];
  Time now = 1;
  Time threadgroup_start = 0;
  Synchronization threadgroup;
  Synchronization simdgroups[kMaxThreads / kLanes];
} state;

void mark_elements(const Binding& binding, size_t axis, int64_t offset, std::vector<bool>& marks) {
  if (axis == binding.sizes.size()) {
    marks[offset] = true;
    return;
  }
  const int64_t count = binding.strides[axis] == 0 ? 1 : binding.sizes[axis];
  for (int64_t i = 0; i < count; ++i) {
    mark_elements(binding, axis + 1, offset + i * binding.strides[axis], marks);
  }
}

Buffer to_buffer(const Binding& binding, const BufferParameter& parameter) {
  Buffer buffer{binding.address, binding.span(), &parameter, binding.element_bytes, {}};
  size_t elements = 1;
  for (size_t axis = 0; axis < binding.sizes.size(); ++axis) {
    elements *= binding.strides[axis] == 0 ? 1 : binding.sizes[axis];
  }
  if (elements * binding.element_bytes < buffer.bytes) {
    buffer.is_element.resize(buffer.bytes / binding.element_bytes);
    mark_elements(binding, 0, 0, buffer.is_element);
  }
  return buffer;
}

// Names the buffer or threadgroup array that the address is in, or nearest to.
std::string locate(const char* address) {
  std::string place = "an address far from any buffer";
  size_t nearest = SIZE_MAX;
  const auto consider = [&](const char* begin, size_t bytes, const std::string& name) {
    const ptrdiff_t offset = address - begin;
    const size_t distance = offset < 0 ? -offset : size_t(offset) - std::min<size_t>(offset, bytes);
    if (distance < nearest) {
      nearest = distance;
      place = join("byte ", offset, " of ", name, ", which spans ", bytes, " bytes");
    }
  };
  for (const Buffer& buffer : state.buffers) {
    consider(buffer.begin, buffer.bytes,
             join("buffer ", buffer.parameter->slot, " '", buffer.parameter->name, "'"));
  }
  for (const ThreadgroupArray& array : state.kernel->arrays) {
    consider(array.address, array.bytes, join("threadgroup array '", array.name, "'"));
  }
  return place;
}

[[noreturn, gnu::cold]] void report(const std::string& what, const char* address) {
  abandon_launch(join(what, ", by thread ", running_thread(), " at ", locate(address)));
}

[[noreturn, gnu::cold]] void report_race(const char* what, unsigned other, const char* address) {
  report(join("race: ", what, " thread ", other, " with no barrier between"), address);
}

enum class Access { kRead, kWrite, kAtomic };

template <Access kAccess>
void check_cell(Cell& cell, unsigned thread, const char* address) {
  const Synchronization& simdgroup = state.simdgroups[thread / kLanes];
  if (kAccess != Access::kAtomic && cell.written >= state.threadgroup.memory &&
      cell.writer != thread &&
      (cell.writer / kLanes != thread / kLanes || cell.written >= simdgroup.memory)) {
    report_race(kAccess == Access::kRead ? "read of a write by" : "write over a write by",
                cell.writer, address);
  }

  const bool recently_read = cell.read >= state.threadgroup.execution;
  const bool other_simdgroups =
      recently_read && (cell.other_simdgroups_read || cell.reader / kLanes != thread / kLanes);
  const bool other_lanes = recently_read && cell.read >= simdgroup.execution &&
                           (cell.other_lanes_read || cell.reader != thread);
  if (kAccess == Access::kRead) {
    if (cell.written < state.threadgroup_start) {
      report("read of threadgroup memory that nothing wrote", address);
    }
    cell.read = state.now;
    cell.reader = thread;
    cell.other_lanes_read = other_lanes;
    cell.other_simdgroups_read = other_simdgroups;
  } else {
    if (other_simdgroups || other_lanes) {
      report("race: write over what another thread read, with no barrier between", address);
    }
    cell.written = state.now;
    cell.writer = thread;
  }
}

template <Access kAccess>
void check(const void* pointer, size_t size) {
  if (is_on_a_stack(pointer) || state.kernel == nullptr) {
    return;
  }
  const char* address = static_cast<const char*>(pointer);
  const size_t array_index = size_t(address - state.region) / ThreadgroupRegion::kSpacing;
  if (array_index < state.kernel->arrays.size()) {
    const ThreadgroupArray& array = state.kernel->arrays[array_index];
    const size_t offset = address - array.address;
    if (offset < array.bytes && size <= array.bytes - offset) {
      const unsigned thread = running_thread();
      for (size_t byte = 0; byte < size; ++byte) {
        check_cell<kAccess>(state.cells[array_index][offset + byte], thread, address);
      }
      return;
    }
  }
  for (const Buffer& buffer : state.buffers) {
    if ((kAccess == Access::kRead || buffer.parameter->writable) && buffer.holds(address, size)) {
      return;
    }
  }
  if (kAccess == Access::kRead && address >= state.kernel->image_begin &&
      address < state.kernel->image_end) {
    return;
  }
  report(
      join("out-of-bounds ", kAccess == Access::kRead ? "read" : "write", " of ", size, " bytes"),
      address);
}

// The start of what the alignment sanitizer passes.
struct MismatchData {
  const char* file;
  uint32_t line;
  uint32_t column;
  const void* type;
  unsigned char log_alignment;
};

}  // namespace

void launch_started(const Launch& launch) {
  state.kernel = launch.kernel;
  if (!launch.kernel->checked) {
    return;
  }
  state.region = ThreadgroupRegion::begin();
  state.buffers.clear();
  for (const BufferParameter& parameter : launch.kernel->parameters) {
    if (const auto& binding = launch.bindings[parameter.slot]) {
      state.buffers.push_back(to_buffer(*binding, parameter));
    }
  }
  // Old histories need no clearing: they all lie before the next threadgroup's start.
  for (size_t i = 0; i < launch.kernel->arrays.size(); ++i) {
    state.cells[i].resize(launch.kernel->arrays[i].bytes);
  }
}

void library_loading() {
  state.kernel = nullptr;
}

void threadgroup_started() {
  threadgroup_synchronized(true);
  state.threadgroup_start = state.now;
}

void threadgroup_synchronized(bool orders_memory) {
  state.threadgroup.execution = ++state.now;
  if (orders_memory) {
    state.threadgroup.memory = state.now;
  }
}

void simdgroup_synchronized(unsigned simdgroup, bool orders_memory) {
  state.simdgroups[simdgroup].execution = ++state.now;
  if (orders_memory) {
    state.simdgroups[simdgroup].memory = state.now;
  }
}

void atomic_access(const void* address) {
  check<Access::kAtomic>(address, sizeof(uint32_t));
}

#define SIM_HOOK(name, access, size)          \
  SIM_EXPORT void name(const void* address) { \
    check<Access::access>(address, size);     \
  }
#define SIM_HOOKS(size)                              \
  SIM_HOOK(__tsan_read##size, kRead, size)           \
  SIM_HOOK(__tsan_write##size, kWrite, size)         \
  SIM_HOOK(__tsan_unaligned_read##size, kRead, size) \
  SIM_HOOK(__tsan_unaligned_write##size, kWrite, size)
SIM_HOOKS(1)
SIM_HOOKS(2)
SIM_HOOKS(4)
SIM_HOOKS(8)
SIM_HOOKS(16)

SIM_EXPORT void __tsan_read_range(const void* address, size_t size) {
  check<Access::kRead>(address, size);
}

SIM_EXPORT void __tsan_write_range(const void* address, size_t size) {
  check<Access::kWrite>(address, size);
}

// clang copies and clears structs through these.
SIM_EXPORT void* __tsan_memcpy(void* target, const void* source, size_t size) {
  check<Access::kRead>(source, size);
  check<Access::kWrite>(target, size);
  return __builtin_memmove(target, source, size);
}

SIM_EXPORT void* __tsan_memmove(void* target, const void* source, size_t size) {
  return __tsan_memcpy(target, source, size);
}

SIM_EXPORT void* __tsan_memset(void* target, int value, size_t size) {
  check<Access::kWrite>(target, size);
  return __builtin_memset(target, value, size);
}

SIM_EXPORT void __tsan_init() {}
SIM_EXPORT void __tsan_func_entry(void*) {}
SIM_EXPORT void __tsan_func_exit() {}

SIM_EXPORT void __ubsan_handle_type_mismatch_v1_abort(const MismatchData* data,
                                                      const char* address) {
  report(join("misaligned access at ", data->file, ":", data->line, ", which needs ",
              1 << data->log_alignment, "-byte alignment"),
         address);
}

}  // namespace sim::checker
