#include "call.h"

#include <cstring>
#include <iterator>

namespace mps_ops {
namespace {

void release(const char* kind, StableIValue value) {
  if (*kind == 'T' || *kind == 'W') {
    aoti_torch_delete_tensor_object(reinterpret_cast<AtenTensorHandle>(value));
  } else if (*kind == 's') {
    torch_delete_string(reinterpret_cast<StringHandle>(value));
  } else if (*kind == '?' && value != 0) {
    const std::unique_ptr<StableIValue> present(reinterpret_cast<StableIValue*>(value));
    release(kind + 1, *present);
  } else if (*kind == '[') {
    const auto list = reinterpret_cast<StableListHandle>(value);
    size_t length = 0;
    torch_list_size(list, &length);
    for (size_t i = 0; i < length; ++i) {
      StableIValue item = 0;
      torch_list_get_item(list, i, &item);
      release(kind + 1, item);
    }
    torch_delete_list(list);
  }
}

// Returns the addresses of a tensor's first byte, and of the byte after its last.
std::pair<uintptr_t, uintptr_t> extent_of(AtenTensorHandle tensor, const TensorMeta& meta) {
  void* data = nullptr;
  CHECK_TORCH(aoti_torch_get_data_ptr(tensor, &data));
  const auto start = reinterpret_cast<uintptr_t>(data);
  return {start, start + meta.span() * meta.itemsize};
}

bool may_overlap(AtenTensorHandle first, AtenTensorHandle second) {
  const TensorMeta one(first);
  const TensorMeta other(second);
  if (one.span() == 0 || other.span() == 0) {
    return false;
  }
  const auto [start, end] = extent_of(first, one);
  const auto [other_start, other_end] = extent_of(second, other);
  // On a Mac an address is a buffer object plus an offset, so it compares only within one buffer.
  const bool share_a_buffer =
      start - one.offset * one.itemsize == other_start - other.offset * other.itemsize;
  return share_a_buffer && start < other_end && other_start < end;
}

}  // namespace

TensorMeta::TensorMeta(AtenTensorHandle tensor) {
  int64_t rank = 0;
  int64_t* first_size = nullptr;
  int64_t* first_stride = nullptr;
  CHECK_TORCH(aoti_torch_get_device_type(tensor, &device));
  CHECK_TORCH(aoti_torch_get_dtype(tensor, &dtype));
  CHECK_TORCH(aoti_torch_get_dim(tensor, &rank));
  CHECK_TORCH(aoti_torch_get_storage_offset(tensor, &offset));
  CHECK_TORCH(aoti_torch_get_sizes(tensor, &first_size));
  CHECK_TORCH(aoti_torch_get_strides(tensor, &first_stride));
  itemsize = aoti_torch_dtype_element_size(dtype);
  sizes = {first_size, static_cast<size_t>(rank)};
  strides = {first_stride, static_cast<size_t>(rank)};
}

// On a Mac the data pointer is a buffer object, so only the offset tells the alignment.
int64_t TensorMeta::alignment_bytes() const {
  const int64_t bits = offset * itemsize | kLargestAlignmentBytes;
  return bits & -bits;
}

int64_t TensorMeta::span() const {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    if (sizes[axis] == 0) {
      return 0;
    }
    last += (sizes[axis] - 1) * strides[axis];
  }
  return last + 1;
}

std::vector<StableIValue> items_of(StableListHandle list) {
  size_t length = 0;
  CHECK_TORCH(torch_list_size(list, &length));
  std::vector<StableIValue> items(length);
  for (size_t i = 0; i < length; ++i) {
    CHECK_TORCH(torch_list_get_item(list, i, &items[i]));
  }
  return items;
}

Call::Call(const Signature& signature, const StableIValue* stack)
    : signature_(signature), stack_(stack) {}

Call::~Call() {
  for (size_t i = 0; i < signature_.size(); ++i) {
    release(signature_[i].c_str(), stack_[i]);
  }
}

const std::string& Call::read_key(int64_t operator_index, int64_t override_id) {
  key_.reserve(512);
  values_.slots.reserve(16);
  append(operator_index);
  append(override_id);
  for (size_t i = 0; i < signature_.size(); ++i) {
    read(signature_[i].c_str(), stack_[i]);
  }
  append(writes_overlap());
  return key_;
}

void Call::read(const char* kind, StableIValue value) {
  if (*kind == 'W') {
    written_.push_back(values_.slots.size());
  }
  if (*kind == 'T' || *kind == 'W') {
    read_tensor(reinterpret_cast<AtenTensorHandle>(value));
  } else if (*kind == 's') {
    const auto text = reinterpret_cast<StringHandle>(value);
    const char* characters = nullptr;
    size_t length = 0;
    CHECK_TORCH(torch_string_length(text, &length));
    CHECK_TORCH(torch_string_c_str(text, &characters));
    append(length);
    key_.append(characters, length);
    key_.append(-length % sizeof(int64_t), '\0');
  } else if (*kind == '?') {
    append(value != 0);
    if (value != 0) {
      read(kind + 1, *reinterpret_cast<StableIValue*>(value));
    }
  } else if (*kind == '[') {
    const auto list = reinterpret_cast<StableListHandle>(value);
    size_t length = 0;
    CHECK_TORCH(torch_list_size(list, &length));
    append(length);
    for (size_t i = 0; i < length; ++i) {
      StableIValue item = 0;
      CHECK_TORCH(torch_list_get_item(list, i, &item));
      read(kind + 1, item);
    }
  } else if (*kind == 'f') {
    double number = 0;
    std::memcpy(&number, &value, sizeof(number));
    values_.floats.push_back(number);
  } else if (*kind == 'r') {
    values_.ints.push_back(static_cast<int64_t>(value));
  } else {
    append(value);
  }
}

void Call::read_tensor(AtenTensorHandle tensor) {
  const TensorMeta meta(tensor);
  const int64_t rank = meta.sizes.size();
  const int64_t header[] = {meta.device, meta.dtype, meta.alignment_bytes(), rank};
  append(header, std::size(header));
  append(meta.sizes.data(), rank);
  append(meta.strides.data(), rank);
  values_.slots.push_back(tensor);
}

bool Call::writes_overlap() const {
  const std::vector<AtenTensorHandle>& slots = values_.slots;
  for (const Slot written : written_) {
    for (Slot other = 0; other < slots.size(); ++other) {
      if (other != written && may_overlap(slots[written], slots[other])) {
        return true;
      }
    }
  }
  return false;
}

void Call::append(const int64_t* words, size_t count) {
  key_.append(reinterpret_cast<const char*>(words), count * sizeof(int64_t));
}

void Call::append(int64_t word) {
  append(&word, 1);
}

}  // namespace mps_ops
