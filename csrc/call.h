#pragma once

#include <string>
#include <vector>

#include "torch_abi.h"

namespace mps_ops {

// One string for each argument: "T" tensor, "s" string, "i" integer, "b" bool, "f" float, after
// any of the prefixes "?" optional and "[" list. A float stays out of the key, and goes to kernels.
using Signature = std::vector<std::string>;

// The arguments of one boxed call. A boxed kernel owns them, so this frees them.
// mps_ops/runtime/keys.py reads the key that this writes.
class Call {
 public:
  Call(const Signature& signature, const StableIValue* stack);
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call();

  // Everything that a plan may depend on, as 64-bit words. Also fills tensors() and floats().
  const std::string& read_key(int64_t operator_index, int64_t override_id);

  std::vector<AtenTensorHandle>& tensors() {
    return tensors_;
  }

  const std::vector<float>& floats() const {
    return floats_;
  }

  // Passes the arguments on to whoever reads the stack next.
  void disown() {
    stack_ = nullptr;
  }

 private:
  void read(const char* kind, StableIValue value);
  void read_tensor(AtenTensorHandle tensor);
  void append(const int64_t* words, size_t count);
  void append(int64_t word);

  const Signature& signature_;
  const StableIValue* stack_;
  std::string key_;
  std::vector<AtenTensorHandle> tensors_;
  std::vector<float> floats_;
};

}  // namespace mps_ops
