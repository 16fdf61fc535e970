// The Python module: the ops' signatures, a direct path for eager calls that need no gradient, the
// switches of the built-in kernels, and reports of the build and of the kernel that a shape gets.
#include <optional>

#include "binding/cuda_device.h"
#include "binding/custom_op.h"
#include "binding/paddle_table.h"
#include "binding/tensors.h"
#include "builtin/table.h"
#include "common/cpu_quota.h"
#include "common/parallel.h"
#include "common/testing.h"
#include "op/checks.h"
#include "op/launch.h"
#include "paddle/utils/pybind.h"

namespace paddle_ext {
namespace {

std::string Shown(py::handle value) { return py::repr(value); }

AttrValue ToAttr(const Op& op, const Attr& attr, py::handle value) try {
  // pybind11 would turn None into false, and true into 1.
  if (value.is_none() || (PyBool_Check(value.ptr()) && attr.type != AttrType::kBool)) {
    throw py::cast_error();
  }
  if (attr.type == AttrType::kBool) return value.cast<bool>();
  if (attr.type == AttrType::kInt) return value.cast<int>();
  if (attr.type == AttrType::kDouble) return value.cast<double>();
  return value.cast<std::string>();
} catch (const py::cast_error&) {
  constexpr const char* kNeeded[] = {"a bool", "a 32-bit int", "a float", "a str"};
  throw py::type_error(op.name + ": " + attr.name + " is " + Shown(value) + "; it must be " +
                       kNeeded[static_cast<int>(attr.type)]);
}

void CheckCount(const Op& op, const char* what, size_t came, size_t needed) {
  if (came == needed) return;
  throw py::type_error(op.name + ": " + std::to_string(came) + " " + what +
                       " came; there must be " + std::to_string(needed));
}

Call CallWith(const Op& op, const py::tuple& attrs) {
  CheckCount(op, "attributes", attrs.size(), op.attrs.size());
  Call call = op.BlankCall();
  for (size_t i = 0; i < op.attrs.size(); ++i) {
    call.attrs.emplace_back(op.attrs[i].name, ToAttr(op, op.attrs[i], attrs[i]));
  }
  return call;
}

template <typename Body>
auto WithOpName(const Op& op, Body body) {
  try {
    return body();
  } catch (const std::invalid_argument& error) {
    throw py::value_error(op.name + ": " + error.what());
  }
}

// Returns None where Paddle's own path is needed: for autograd, views and bad input types.
py::object RunEagerly(const Op& op, const py::tuple& inputs, const py::tuple& attrs,
                      bool grad_enabled) {
  static PyObject* const kStopGradient = PyUnicode_InternFromString("stop_gradient");
  CheckCount(op, "inputs", inputs.size(), op.inputs.size());
  std::vector<const paddle::Tensor*> tensors(op.inputs.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const py::object input = inputs[i];
    if (input.is_none()) continue;
    if (!paddle::pybind::PyCheckTensor(input.ptr())) return py::none();
    if (grad_enabled && input.attr(kStopGradient).ptr() == Py_False) return py::none();
    tensors[i] = &reinterpret_cast<paddle::pybind::TensorObject*>(input.ptr())->tensor;
    if (!IsDense(*tensors[i])) return py::none();
  }
  Call call = CallWith(op, attrs);
  const std::vector<paddle::Tensor> outputs = WithOpName(op, [&] {
    const py::gil_scoped_release released;
    return RunCustomOp(op, tensors, call);
  });
  py::list results;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (const int input = op.InPlaceOf(i); input >= 0) {
      const_cast<paddle::Tensor*>(tensors[input])->bump_inplace_version();
      results.append(inputs[input]);
    } else {
      results.append(py::reinterpret_steal<py::object>(paddle::pybind::ToPyObject(outputs[i])));
    }
  }
  return std::move(results);
}

// The attributes, checked, as Paddle's own path takes them.
py::list PaddleAttrs(const Op& op, const py::tuple& attrs) {
  py::list values;
  for (const auto& [name, value] : CallWith(op, attrs).attrs) {
    values.append(value);
    if (const double* exact = std::get_if<double>(&value)) values.append(BitCast<int64_t>(*exact));
  }
  return values;
}

using Specs = std::vector<std::optional<std::pair<Shape, std::string>>>;

// A call whose tensors are only a shape and the name of a dtype.
Call CallWith(const Op& op, const Specs& inputs, const py::tuple& attrs) {
  CheckCount(op, "inputs", inputs.size(), op.inputs.size());
  Call call = CallWith(op, attrs);
  for (size_t i = 0; i < call.inputs.size(); ++i) {
    Arg& arg = call.inputs[i];
    arg.present = inputs[i].has_value();
    if (!arg) continue;
    arg.shape = inputs[i]->first;
    arg.dtype = DtypeNamed(inputs[i]->second);
  }
  return call;
}

void CheckCall(const Op& op, const Specs& inputs, const py::tuple& attrs) {
  Call call = CallWith(op, inputs, attrs);
  WithOpName(op, [&] { Infer(op, call); });
}

// The name and workspace of each kernel that the call launches.
py::list Kernels(const Op& op, const Specs& inputs, const py::tuple& attrs, const Gpu& gpu) {
  Call call = CallWith(op, inputs, attrs);
  py::list kernels;
  for (const Choice& choice : WithOpName(op, [&] { return Explain(op, call, gpu); })) {
    kernels.append(py::make_tuple(choice.kernel.text(), choice.workspace_bytes));
  }
  return kernels;
}

// `make_samples` (builtin_kernels/samples.py) gives pairs of dicts: NumPy arrays, and attributes.
void InstallBuiltins(const std::string& version, bool with_gpu, bool paddle_has_gpu_code,
                     const py::function& make_samples) {
  const auto convert = [&](const builtin::Kernel& kernel, Dtype dtype, bool is_tested) {
    using Pair = std::pair<std::map<std::string, py::object>, std::map<std::string, AttrValue>>;
    std::vector<builtin::Sample> samples;
    for (const auto& [arrays, attrs] :
         make_samples(kernel.name, NameOf(dtype), kernel.arguments, is_tested)
             .cast<std::vector<Pair>>()) {
      builtin::Sample& sample = samples.emplace_back(builtin::Sample{{}, attrs});
      for (const auto& [name, array] : arrays) {
        sample.tensors[name] = {array.attr("shape").cast<Shape>(),
                                DtypeNamed(py::str(array.attr("dtype")).cast<std::string>()),
                                array.attr("tobytes")().cast<std::string>()};
      }
    }
    return samples;
  };
  builtin::Install({version, with_gpu, paddle_has_gpu_code, convert});
}

py::list BuiltinOutcomes() {
  py::list rows;
  for (const auto& [kernel, device, dtype, taken, reason] : builtin::Outcomes()) {
    rows.append(py::make_tuple(kernel, device, NameOf(dtype), taken, reason));
  }
  return rows;
}

}  // namespace

PYBIND11_MODULE(paddle_ext_native, module) {
  py::class_<Gpu>(module, "Gpu", py::module_local())
      .def(py::init([](int arch, int sm_count, int shared_bytes, float bytes, float fmas) {
        if (!(bytes > 0 && fmas > 0))
          Refuse("gpu has the rates ", bytes, " and ", fmas, "; both must be positive");
        return Gpu{arch, sm_count, shared_bytes, {bytes, fmas}};
      }))
      .def_readonly("arch", &Gpu::arch)
      .def_readonly("sm_count", &Gpu::sm_count)
      .def_readonly("shared_bytes", &Gpu::shared_bytes)
      .def_property_readonly(
          "rates", [](const Gpu& gpu) { return py::make_tuple(gpu.rates.bytes, gpu.rates.fmas); });

  py::class_<Op>(module, "Op", py::module_local())
      .def_readonly("name", &Op::name)
      .def_readonly("outputs", &Op::outputs)
      .def_property_readonly("inputs", PaddleInputNames)
      .def_property_readonly("attrs", PaddleAttrNames)
      .def("in_place_of", &Op::InPlaceOf)
      .def("run_eagerly", RunEagerly)
      .def("paddle_attrs", PaddleAttrs)
      .def("check", CheckCall)
      .def("kernels", Kernels)
      .def("has",
           [](const Op& op, const std::string& name) { return op.BlankCall()[name].present; })
      .def("flag", [](const Op& op, const py::tuple& attrs, const std::string& name) {
        return CallWith(op, attrs).attr<bool>(name);
      });

  module.attr("OP_PREFIX") = kOpPrefix;
  module.attr("BUILD") = PADDLE_EXT_BUILD;
  module.def("find_op", FindOp, py::return_value_policy::reference);
  module.def("op_names", OpNames);
  module.def("kernel_names", KernelName::All);
  module.def("add_fastdeploy_names", AddFastDeployNames);
  module.def("withhold", Withhold);
  module.def("release", [](const std::vector<std::string>& names, py::function load) {
    Release(names, load);
  });
  module.def("install_builtins", InstallBuiltins);
  module.def("enable_builtins", builtin::SetEnabled);
  module.def("builtin_outcomes", BuiltinOutcomes);
  module.def("builtin_calls", builtin::CallCounts);
  module.def("describe_gpu", DescribeGpu);
  module.def("check_built_for", CheckBuiltFor);
  module.def("thread_count", ThreadCount);
  module.def("override_omp_num_threads", OverrideOmpNumThreads);
  module.def("cpu_quota", CpuQuota);
  module.def("limit_arch", [](int arch) { testing::arch_limit = arch; });
  module.def("limit_sms", [](int count) { testing::sm_limit = count; });
  module.def("limit_shared_memory", [](int bytes) { testing::shared_limit = bytes; });
  module.def("poison_gemms", [](bool on) { testing::poison_gemms = on; });
  module.def("poison", [](bool on) { testing::poison = on; });
}

}  // namespace paddle_ext
