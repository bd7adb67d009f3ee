// Memory, streams and random numbers.
#include "device.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "queue.h"

namespace sim {
namespace {

class Allocator final : public c10::Allocator {
  // Unused bytes behind each tensor: the checker can then tell an overrun from the next tensor.
  static constexpr size_t kGap = 256;

  c10::DataPtr allocate(size_t bytes) override {
    require_off_queue("an allocation");
    c10::DataPtr memory = c10::GetDefaultCPUAllocator()->allocate(bytes > 0 ? bytes + kGap : 0);
    memory.unsafe_set_device(kMps);
    return memory;
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

// One device and one stream, on which all work is finished by the time its call returns.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override {
    return c10::kMPS;
  }
  c10::Device exchangeDevice(c10::Device) const override {
    return kMps;
  }
  c10::Device getDevice() const override {
    return kMps;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return 1;
  }
  c10::Stream getStream(c10::Device) const override {
    return c10::Stream(c10::Stream::DEFAULT, kMps);
  }
  c10::Stream getDefaultStream(c10::Device) const override {
    return getStream(kMps);
  }
  c10::Stream getNewStream(c10::Device, int) const override {
    return getStream(kMps);
  }
  c10::Stream exchangeStream(c10::Stream) const override {
    return getStream(kMps);
  }
  bool queryEvent(void*) const override {
    return true;
  }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
  void synchronizeEvent(void*) const override {}
  void synchronizeStream(const c10::Stream&) const override {}
  void synchronizeDevice(c10::DeviceIndex) const override {}
};

// Says "mps", and draws from a CPU generator of its own.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(at::Generator source = at::detail::createCPUGenerator())
      : GeneratorImpl(kMps, c10::DispatchKeySet(c10::DispatchKey::MPS)), host(std::move(source)) {}

  void set_current_seed(uint64_t seed) override {
    host.set_current_seed(seed);
  }
  uint64_t current_seed() const override {
    return host.current_seed();
  }
  uint64_t seed() override {
    return host.seed();
  }
  void set_offset(uint64_t) override {
    TORCH_CHECK(false, "the simulated mps device has no generator offsets");
  }
  uint64_t get_offset() const override {
    return 0;
  }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    return new Generator(host.clone());
  }

  at::Generator host;
};

const at::Generator& default_generator() {
  static const auto* const generator = new at::Generator(at::make_generator<Generator>());
  return *generator;
}

// torch looks this class up by its name.
struct MPSHooks final : at::MPSHooksInterface {
  // Older releases of torch pass an empty struct.
  explicit MPSHooks(auto&&...) {}

  bool hasMPS() const override {
    return true;
  }
  bool isBuilt() const override {
    return true;
  }
  bool isAvailable() const override {
    return true;
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }
  c10::DeviceIndex deviceCount() const override {
    return 1;
  }
  c10::DeviceIndex getCurrentDevice() const override {
    return 0;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return default_generator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex) const override {
    return at::make_generator<Generator>();
  }
  c10::Allocator* getMPSDeviceAllocator() const override {
    return device_allocator();
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetDefaultCPUAllocator();
  }
  void init() const override {}
  void deviceSynchronize() const override {}
  void emptyCache() const override {}
};

}  // namespace

c10::Allocator* device_allocator() {
  static Allocator* const allocator = new Allocator;
  return allocator;
}

at::Generator host_generator(const std::optional<at::Generator>& generator) {
  const at::Generator& chosen = generator ? *generator : default_generator();
  TORCH_CHECK(chosen.device().is_mps(), "Expected a 'mps' device type for generator but found '",
              chosen.device().type(), "'");
  return chosen.get<Generator>()->host;
}

void require_off_queue(const char* action) {
  TORCH_CHECK(!is_on_queue(), action, " inside a command block would hang on a Mac");
}

}  // namespace sim

C10_REGISTER_GUARD_IMPL(MPS, sim::Guard);

namespace at {
using sim::MPSHooks;
REGISTER_MPS_HOOKS(MPSHooks);
}  // namespace at
