// This defines the Python module mps_ops._C. It includes nothing of torch's.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "device_facts.h"
#include "launcher.h"
#include "operators.h"
#include "plan_cache.h"
#include "replay.h"

namespace py = pybind11;

namespace mps_ops {
namespace {

template <typename T>
void read_field(py::handle object, const char* name, T& field) {
  field = object.attr(name).cast<T>();
}

template <typename Convert>
auto read_list(py::handle object, const char* name, Convert convert) {
  std::vector<decltype(convert(object))> items;
  for (const py::handle item : object.attr(name)) {
    items.push_back(convert(item));
  }
  return items;
}

// Each of these converts the matching class of mps_ops.runtime.native or mps_ops.runtime.plan.

Layout to_layout(py::handle source) {
  Layout layout;
  read_field(source, "shape", layout.sizes);
  read_field(source, "strides", layout.strides);
  read_field(source, "dtype_code", layout.dtype);
  return layout;
}

RuntimeInt to_runtime_int(py::handle source) {
  RuntimeInt bounds;
  read_field(source, "position", bounds.position);
  read_field(source, "low", bounds.low);
  read_field(source, "high", bounds.high);
  read_field(source, "name", bounds.name);
  return bounds;
}

Patch to_patch(py::handle source) {
  Patch patch;
  read_field(source.attr("argument"), "position", patch.position);
  read_field(source, "byte_offset", patch.byte_offset);
  read_field(source, "scale", patch.scale);
  read_field(source, "base", patch.base);
  return patch;
}

Argument to_argument(py::handle source) {
  Argument argument;
  read_field(source, "kind", argument.kind);
  read_field(source, "word", argument.word);
  read_field(source, "text", argument.text);
  argument.items = read_list(source, "items", to_argument);
  return argument;
}

Launch to_launch(py::handle source) {
  Launch launch;
  read_field(source, "kernel", launch.kernel);
  read_field(source, "buffers", launch.buffers);
  read_field(source, "parameters", launch.params.packed);
  launch.params.patches = read_list(source, "patches", to_patch);
  const py::object program = source.attr("program_params");
  read_field(program, "packed", launch.program_params.packed);
  read_field(program, "floats", launch.program_params.floats);
  launch.program_params.patches = read_list(program, "patches", to_patch);
  read_field(source, "threads", launch.threads);
  read_field(source, "group_size", launch.group_size);
  read_field(source, "note", launch.note);
  return launch;
}

CallAten to_call_aten(py::handle source) {
  CallAten call;
  read_field(source, "name", call.name);
  read_field(source, "overload", call.overload);
  call.arguments = read_list(source, "arguments", to_argument);
  read_field(source, "results", call.results);
  call.layouts = read_list(source, "layouts", to_layout);
  read_field(source, "returns_list", call.returns_list);
  read_field(source, "note", call.note);
  return call;
}

Step to_step(py::handle source) {
  const auto kind = py::type::handle_of(source).attr("__name__").cast<std::string>();
  if (kind == "NativeLaunch") {
    return to_launch(source);
  }
  if (kind == "NativeCallAten") {
    return to_call_aten(source);
  }
  const auto slot = source.attr("slot").cast<Slot>();
  if (kind == "Free") {
    return Free{slot};
  }
  const Layout layout = to_layout(source.attr("layout"));
  if (kind == "NativeAllocate") {
    return Allocate{slot, layout};
  }
  return View{slot, source.attr("base").cast<Slot>(), layout,
              source.attr("offset").cast<int64_t>()};
}

Plan to_plan(py::handle source) {
  Plan plan;
  plan.steps = read_list(source, "steps", to_step);
  plan.runtime_ints = read_list(source, "runtime_ints", to_runtime_int);
  read_field(source, "results", plan.results);
  read_field(source, "slot_count", plan.slot_count);
  read_field(source, "returns_list", plan.returns_list);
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

void raise_errors_in_python(py::object of_aten_call, py::object of_allocation) {
  ErrorSources sources;
  sources.of_aten_call = [callback = of_aten_call.release()] {
    const py::gil_scoped_acquire gil;
    callback();
  };
  sources.of_allocation = [callback = of_allocation.release()](const Layout& layout) {
    const py::gil_scoped_acquire gil;
    callback(layout.sizes, layout.strides, layout.dtype);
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
