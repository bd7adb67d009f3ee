// Stock operators on the virtual device: each runs its CPU kernel on the same bytes.
#include <ATen/EmptyTensor.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/zeros_like.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <cmath>
#include <set>

#include "device.h"

namespace sim {
namespace {

using at::Tensor;
using c10::DispatchKey;
using std::optional;

constexpr c10::DispatchKeySet kMpsKeys(DispatchKey::MPS);

c10::ScalarType supported(c10::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype != c10::kDouble && dtype != c10::kComplexDouble,
                   "the MPS framework doesn't support float64; use float32 instead");
  return dtype;
}

Tensor empty(c10::IntArrayRef sizes, optional<c10::ScalarType> dtype, optional<c10::Layout>,
             optional<c10::Device>, optional<bool>, optional<c10::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, device_allocator(), kMpsKeys,
                                   supported(c10::dtype_or_default(dtype)), format);
}

Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                     optional<c10::ScalarType> dtype, optional<c10::Layout>, optional<c10::Device>,
                     optional<bool>) {
  return at::detail::empty_strided_generic(sizes, strides, device_allocator(), kMpsKeys,
                                           supported(c10::dtype_or_default(dtype)));
}

Tensor laid_out_like(const Tensor& model, c10::Storage storage, DispatchKey key) {
  c10::DispatchKeySet keys(key);
  if (model._is_zerotensor()) {
    keys = keys.add(DispatchKey::ZeroTensor);  // it has no bytes behind it
  }
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, model.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(),
                                                      model.storage_offset());
  tensor._set_conj(model.is_conj());
  tensor._set_neg(model.is_neg());
  return tensor;
}

// The CPU aliases of one call's mps tensors. A tensor or storage that is seen twice gets the same
// alias, which keeps the CPU kernels' overlap checks meaningful.
class Aliases {
 public:
  c10::Storage to_host(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (device.is_alias_of(storage)) {
        return host;
      }
    }
    const c10::Storage host({}, storage.nbytes(), c10::DataPtr(storage.mutable_data(), c10::kCPU),
                            c10::GetDefaultCPUAllocator(), true);
    return storages_.emplace_back(storage, host).second;
  }

  Tensor to_host(const Tensor& tensor) {
    for (const auto& [device, host] : tensors_) {
      if (device.is_same(tensor)) {
        return host;
      }
    }
    Tensor host = laid_out_like(tensor, to_host(tensor.storage()), DispatchKey::CPU);
    return tensors_.emplace_back(tensor, std::move(host)).second;
  }

  c10::Storage to_device(const c10::Storage& storage) {
    for (const auto& [device, host] : storages_) {
      if (host.is_alias_of(storage)) {
        return device;
      }
    }
    const auto release = [](void* owner) {
      delete static_cast<c10::Storage*>(owner);
    };
    c10::DataPtr memory(storage.mutable_data(), new c10::Storage(storage), release, kMps);
    const c10::Storage device({}, storage.nbytes(), std::move(memory), device_allocator(), true);
    return storages_.emplace_back(device, storage).first;
  }

  Tensor to_device(const Tensor& tensor) {
    for (const auto& [device, host] : tensors_) {
      if (host.is_same(tensor)) {
        return device;
      }
    }
    supported(tensor.scalar_type());
    return laid_out_like(tensor, to_device(tensor.storage()), DispatchKey::MPS);
  }

  // resize_, set_ and out= may have regrown a storage or reshaped a tensor.
  void mirror_changes() {
    for (const auto& [device, host] : storages_) {
      if (host.data() != device.data()) {
        c10::DataPtr memory = host.set_data_ptr(c10::DataPtr(host.mutable_data(), c10::kCPU));
        memory.unsafe_set_device(kMps);
        device.set_nbytes(host.nbytes());
        device.set_data_ptr_noswap(std::move(memory));
      }
    }
    for (const auto& [device, host] : tensors_) {
      c10::TensorImpl& target = *device.unsafeGetTensorImpl();
      if (c10::Storage storage = to_device(host.storage());
          !storage.is_alias_of(device.storage())) {
        target.set_storage_keep_dtype(std::move(storage));
      }
      if (host.sizes() != device.sizes() || host.strides() != device.strides() ||
          host.storage_offset() != device.storage_offset()) {
        target.set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
      }
    }
  }

 private:
  std::vector<std::pair<Tensor, Tensor>> tensors_;
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

c10::IValue map_tensors(const c10::IValue& value, const std::function<Tensor(const Tensor&)>& map) {
  if (value.isTensor()) {
    return value.toTensor().defined() ? c10::IValue(map(value.toTensor())) : value;
  }
  if (!value.isTensorList() && !value.isOptionalTensorList()) {
    return value;
  }
  c10::impl::GenericList mapped(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    mapped.push_back(map_tensors(item, map));
  }
  return mapped;
}

bool takes_cpu_tensors(const std::string& name) {
  static const std::set<std::string> names = {"aten::copy_", "aten::index",
                                              "aten::_index_put_impl_",
                                              "aten::_pack_padded_sequence", "aten::_ctc_loss"};
  return names.count(name) != 0;
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  require_off_queue("an operator");
  Aliases aliases;
  Tensor cpu_destination;

  auto argument = stack->end() - schema.arguments().size();
  for (const c10::Argument& formal : schema.arguments()) {
    c10::IValue& value = *argument++;
    if (value.isDevice()) {
      value = c10::Device(c10::kCPU);
    } else if (value.isStorage()) {
      value = aliases.to_host(value.toStorage());
    } else if (formal.name() == "generator") {
      value = host_generator(value.toOptional<at::Generator>());
    } else {
      value = map_tensors(value, [&](const Tensor& tensor) {
        if (tensor.is_mps()) {
          return aliases.to_host(tensor);
        }
        TORCH_CHECK(tensor.dim() == 0 || takes_cpu_tensors(schema.name()), schema.name(),
                    ": expected all tensors on the same device, but '", formal.name(), "' is on ",
                    tensor.device(), " and others are on mps");
        if (formal.alias_info() != nullptr) {
          cpu_destination = tensor;
        }
        return tensor;
      });
    }
  }

  {
    // Autograd and autocast have already seen this call, under their mps keys.
    const c10::impl::ExcludeDispatchKeyGuard seen(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset);
    op.redispatchBoxed(c10::DispatchKeySet(DispatchKey::CPU), stack);
  }

  aliases.mirror_changes();
  for (auto result = stack->end() - schema.returns().size(); result != stack->end(); ++result) {
    *result = map_tensors(*result, [&](const Tensor& tensor) {
      return tensor.is_same(cpu_destination) ? tensor : aliases.to_device(tensor);
    });
  }
}

// ATen's own kernel asserts that a fused one for MPS exists. As on a Mac, this is one kernel with a
// contiguous result, but is written out if it needs a gradient or has dropout.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value,
                 const optional<Tensor>& given_mask, double dropout, bool is_causal,
                 optional<double> scale, bool has_groups) {
  optional<Tensor> mask = given_mask && given_mask->defined() ? given_mask : std::nullopt;
  bool is_fused = dropout == 0;
  for (const Tensor& tensor : {query, key, value, mask.value_or(query)}) {
    is_fused = is_fused && tensor.is_mps() && !at::isTensorSubclassLike(tensor) &&
               !(c10::GradMode::is_enabled() && tensor.requires_grad()) &&
               !tensor._fw_grad(0).defined();
  }
  if (is_fused) {
    require_off_queue("an operator");
    Aliases aliases;
    const c10::impl::ExcludeDispatchKeyGuard seen(c10::autocast_dispatch_keyset);
    mask = mask ? optional(aliases.to_host(*mask)) : mask;
    const Tensor result = at::scaled_dot_product_attention(
        aliases.to_host(query), aliases.to_host(key), aliases.to_host(value), mask, dropout,
        is_causal, scale, has_groups);
    return aliases.to_device(result.contiguous());
  }
  if (mask && mask->scalar_type() == c10::kBool) {
    mask = at::zeros_like(*mask, query.scalar_type()).masked_fill(mask->logical_not(), -INFINITY);
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(query, key, value, mask, dropout,
                                                            is_causal, {}, scale, has_groups));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradMPS, library) {
  library.impl("scaled_dot_product_attention", TORCH_FN(attention));
}

TORCH_LIBRARY_IMPL(aten, MPS, library) {
  c10::SetAllocator(c10::kMPS, device_allocator());
  std::set<std::string> done;
  const auto add = [&](const std::string& name, auto&& kernel) {
    if (done.insert(name).second) {
      library.impl(name.c_str(), std::move(kernel));
    }
  };
  const auto add_on_host = [&](const std::string& name) {
    add(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  };

  add("empty.memory_format", TORCH_FN(empty));
  add("empty_strided", TORCH_FN(empty_strided));
  add("scaled_dot_product_attention", TORCH_FN(attention));

  // These touch only metadata, so torch's own versions serve any device.
  add("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  add("view", TORCH_FN(at::native::view));
  add("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  add("unfold", TORCH_FN(at::native::unfold));
  add("view_as_real", TORCH_FN(at::native::view_as_real));
  add("view_as_complex", TORCH_FN(at::native::view_as_complex));
  add("is_set_to", TORCH_FN(at::native::is_set_to));

  // The generic kernels of these would notice the device, and head for code that this build lacks.
  for (const char* name : {"copy_", "convolution", "_convolution", "convolution_backward"}) {
    add_on_host(name);
  }

  // One by one, not a catch-all: a custom operator with no MPS kernel must fail as on a Mac.
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const std::string prefix = "aten::";
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (name.name.starts_with(prefix) && op->hasKernelForDispatchKey(DispatchKey::CPU) &&
        !op->hasKernelForDispatchKey(DispatchKey::MPS)) {
      const std::string overload = name.overload_name.empty() ? "" : "." + name.overload_name;
      add_on_host(name.name.substr(prefix.size()) + overload);
    }
  }
}

}  // namespace sim
