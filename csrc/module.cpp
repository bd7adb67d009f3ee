// The Python face of the extension: mps_ops._C. It includes nothing of torch's.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "device_facts.h"
#include "launcher.h"
#include "operators.h"
#include "plan_cache.h"

namespace py = pybind11;

namespace mps_ops {
namespace {

template <typename T>
void read_field(py::handle object, const char* name, T& field) {
  field = object.attr(name).cast<T>();
}

// From mps_ops.runtime.native.NativePlan.
Plan to_plan(py::handle source) {
  Plan plan;
  for (const py::handle item : source.attr("allocations")) {
    Allocation& allocation = plan.allocations.emplace_back();
    read_field(item, "shape", allocation.sizes);
    read_field(item, "strides", allocation.strides);
    read_field(item, "dtype_code", allocation.dtype);
  }
  for (const py::handle item : source.attr("launches")) {
    Launch& launch = plan.launches.emplace_back();
    read_field(item, "kernel", launch.kernel);
    read_field(item, "buffers", launch.buffers);
    read_field(item, "parameters", launch.parameters);
    read_field(item, "operands", launch.operands);
    read_field(item, "floats", launch.floats);
    read_field(item, "threads", launch.threads);
    read_field(item, "group_size", launch.group_size);
  }
  read_field(source, "results", plan.results);
  read_field(source, "returns_list", plan.returns_list);
  read_field(source, "stock_operator", plan.stock_operator);
  read_field(source, "note", plan.note);
  return plan;
}

// The callbacks are released, never freed: they may be called while Python shuts down.
void implement_in_python(const std::string& name, std::vector<std::string> signature,
                         py::object planner) {
  implement_operator(name, std::move(signature), [callback = planner.release()](const auto& key) {
    const py::gil_scoped_acquire gil;
    return to_plan(callback(py::bytes(key)));
  });
}

void observe_in_python(py::object observer) {
  set_observer([callback = observer.release()](const std::string& note) {
    const py::gil_scoped_acquire gil;
    callback(py::bytes(note));
  });
}

void raise_errors_in_python(py::object of_stock_call, py::object of_allocation) {
  ErrorSources sources;
  sources.of_stock_call = [callback = of_stock_call.release()] {
    const py::gil_scoped_acquire gil;
    callback();
  };
  sources.of_allocation = [callback = of_allocation.release()](const Allocation& allocation) {
    const py::gil_scoped_acquire gil;
    callback(allocation.sizes, allocation.strides, allocation.dtype);
  };
  set_error_sources(std::move(sources));
}

py::object device_facts() {
#ifdef __APPLE__
  if (const std::optional<DeviceFacts> facts = read_device_facts()) {
    py::dict fields;
    fields["name"] = facts->name;
    fields["family"] = facts->family;
    fields["cores"] = facts->cores;
    fields["max_threads_per_threadgroup"] = facts->max_threads_per_threadgroup;
    fields["max_threadgroup_bytes"] = facts->max_threadgroup_bytes;
    fields["max_buffer_bytes"] = facts->max_buffer_bytes;
    fields["macos_version"] = py::tuple(py::cast(facts->macos_version));
    fields["macos_build"] = facts->macos_build;
    return fields;
  }
#endif
  return py::none();
}

py::dict plan_cache_statistics() {
  const PlanCache::Statistics statistics = PlanCache::instance().statistics();
  return py::dict(py::arg("plans") = statistics.plans, py::arg("misses") = statistics.misses);
}

}  // namespace
}  // namespace mps_ops

PYBIND11_MODULE(_C, module) {
  using namespace mps_ops;
  module.def("define_operator", &define_operator);
  module.def("implement_operator", &implement_in_python);
  module.def("set_override_id", &set_override_id);
  module.def("set_observer", &observe_in_python);
  module.def("set_error_sources", &raise_errors_in_python);
  module.def("observe_launches", &observe_launches);
  module.def("clear_plan_cache", [] { PlanCache::instance().clear(); });
  module.def("plan_cache_statistics", &plan_cache_statistics);
  module.def("use_metal_library", &use_metal_library);
  module.def("compile_kernel", &compile_kernel, py::call_guard<py::gil_scoped_release>());
  module.def("device_facts", &device_facts);
}
