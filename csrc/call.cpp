#include "call.h"

#include <cstring>
#include <iterator>

namespace mps_ops {
namespace {

// The widest load is 16 bytes: 8 elements of the narrowest dtype.
constexpr int64_t kLargestAlignment = 8;

void release(const char* kind, StableIValue value) {
  if (*kind == 'T') {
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

}  // namespace

Call::Call(const Signature& signature, const StableIValue* stack)
    : signature_(signature), stack_(stack) {}

Call::~Call() {
  for (size_t i = 0; stack_ != nullptr && i < signature_.size(); ++i) {
    release(signature_[i].c_str(), stack_[i]);
  }
}

const std::string& Call::read_key(int64_t operator_index, int64_t override_id) {
  key_.reserve(512);
  tensors_.reserve(8);
  append(operator_index);
  append(override_id);
  for (size_t i = 0; i < signature_.size(); ++i) {
    read(signature_[i].c_str(), stack_[i]);
  }
  return key_;
}

void Call::read(const char* kind, StableIValue value) {
  if (*kind == 'T') {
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
    floats_.push_back(static_cast<float>(number));
  } else {
    append(value);
  }
}

void Call::read_tensor(AtenTensorHandle tensor) {
  int32_t device = 0;
  int32_t dtype = 0;
  int64_t rank = 0;
  int64_t offset = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  CHECK_TORCH(aoti_torch_get_device_type(tensor, &device));
  CHECK_TORCH(aoti_torch_get_dtype(tensor, &dtype));
  CHECK_TORCH(aoti_torch_get_dim(tensor, &rank));
  CHECK_TORCH(aoti_torch_get_storage_offset(tensor, &offset));
  CHECK_TORCH(aoti_torch_get_sizes(tensor, &sizes));
  CHECK_TORCH(aoti_torch_get_strides(tensor, &strides));

  // On a Mac the data pointer is a buffer object, so only the offset tells the alignment.
  const int64_t offset_bits = offset | kLargestAlignment;
  const int64_t alignment = offset_bits & -offset_bits;

  const int64_t header[] = {device, dtype, alignment, rank};
  append(header, std::size(header));
  append(sizes, rank);
  append(strides, rank);
  tensors_.push_back(tensor);
}

void Call::append(const int64_t* words, size_t count) {
  key_.append(reinterpret_cast<const char*>(words), count * sizeof(int64_t));
}

void Call::append(int64_t word) {
  append(&word, 1);
}

}  // namespace mps_ops
