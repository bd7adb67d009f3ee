#pragma once

#include <span>
#include <string>
#include <vector>

#include "replay.h"
#include "torch_abi.h"

namespace mps_ops {

// It holds one string for each argument: "T" tensor, "W" tensor that the call writes, "s" string,
// "i" integer, "r" run-time int, "b" bool or "f" float, after any of the prefixes "?" optional and
// "[" list. Run-time ints and floats stay out of the key, and are patched into kernels' parameters.
using Signature = std::vector<std::string>;

// The widest load is four elements of 8 bytes. mps_ops/runtime/tensor_meta.py has the same number.
constexpr int64_t kLargestAlignmentBytes = 32;

// Everything about a tensor but its values. It borrows the sizes and strides.
struct TensorMeta {
  explicit TensorMeta(AtenTensorHandle tensor);

  int64_t alignment_bytes() const;
  // Returns how many elements lie from the first to the last.
  int64_t span() const;

  int32_t device = 0;
  int32_t dtype = 0;
  int64_t itemsize = 0;
  int64_t offset = 0;
  std::span<const int64_t> sizes;
  std::span<const int64_t> strides;
};

std::vector<StableIValue> items_of(StableListHandle list);

// The arguments of one boxed call. A boxed kernel owns them, so this frees them.
// mps_ops/runtime/keys.py reads the key that this writes.
class Call {
 public:
  Call(const Signature& signature, const StableIValue* stack);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // Returns everything that a plan may depend on, as 64-bit words. It also fills values().
  const std::string& read_key(int64_t operator_index, int64_t override_id);

  CallValues& values() {
    return values_;
  }

 private:
  void read(const char* kind, StableIValue value);
  void read_tensor(AtenTensorHandle tensor);
  bool writes_overlap() const;
  void append(const int64_t* words, size_t count);
  void append(int64_t word);

  const Signature& signature_;
  const StableIValue* stack_;
  std::string key_;
  CallValues values_;
  std::vector<Slot> written_;
};

}  // namespace mps_ops
