// mezzo._native. Its types are in python/mezzo/_native.pyi.

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "mezzo/python/binding/imported_trainer.h"
#include "mezzo/tools/cli/command_line.h"

namespace nb = nanobind;

// A tensor is a DLPack capsule. One that comes in is only borrowed, since letting go of another framework's memory
// would wait for the GPU.
template <>
struct nb::detail::type_caster<mezzo::Tensor> {
  NB_TYPE_CASTER(mezzo::Tensor, const_name("Capsule"))

  bool from_python(handle capsule, uint8_t, cleanup_list*) noexcept try {
    if (PyCapsule_IsValid(capsule.ptr(), "dltensor") == 0) return false;
    DLManagedTensor borrowed{static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"))->dl_tensor};
    value = mezzo::from_dlpack(&borrowed);
    return true;
  } catch (const std::exception&) {
    return false;
  }

  static handle from_cpp(const mezzo::Tensor& tensor, rv_policy, cleanup_list*) noexcept try {
    return PyCapsule_New(mezzo::to_dlpack(tensor), "dltensor", [](PyObject* capsule) {
      if (PyCapsule_IsValid(capsule, "dltensor") == 0) return;  // whoever takes it over renames it
      auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
      managed->deleter(managed);
    });
  } catch (const std::exception&) {
    return {};
  }
};

namespace mezzo {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Names = std::vector<std::string>;

CUstream_st* stream_at(uintptr_t address) { return std::bit_cast<CUstream_st*>(address); }

void bind_errors(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<InvalidInput> invalid(module, "InvalidInput",
                                            nb::make_tuple(error, nb::handle(PyExc_ValueError)));
  const nb::exception<MachineError> machine(module, "MachineError", error);
  const nb::exception<OutOfMemory> memory(module, "OutOfMemory", machine);
  const nb::exception<Diverged> diverged(module, "Diverged", error);
  const nb::exception<Inaccurate> inaccurate(module, "Inaccurate", error);
}

void bind_trainer(nb::module_& module) {
  using Trainer = ImportedTrainer;
  nb::class_<Group>(module, "Group")
      .def_static(
          "join", [] { return Group::join(); }, WithoutGil())
      .def_prop_ro("rank", &Group::rank)
      .def_prop_ro("size", &Group::size)
      .def(
          "leave",
          [](Group& group, bool has_failed) {
            if (has_failed) group.abandon();
            group = {};
          },
          WithoutGil());
  nb::class_<Checkpoint>(module, "Checkpoint")
      .def_static(
          "load", [](const std::string& file) { return Checkpoint::load(file); }, WithoutGil())
      .def("status", &Checkpoint::status);
  nb::class_<StepStatus>(module, "Status")
      .def(nb::init<>())
      .def_ro("steps", &StepStatus::steps)
      .def_ro("skipped_steps", &StepStatus::skipped_steps)
      .def_ro("loss", &StepStatus::loss)
      .def_ro("loss_scale", &StepStatus::loss_scale)
      .def_ro("gradient_norm", &StepStatus::gradient_norm);
  nb::class_<LoraOptions>(module, "LoraOptions").def(nb::init<int64_t, float, float, Names>());
  nb::class_<GroupSettings>(module, "GroupSettings").def(nb::init<float, float, float, float, float>());
  nb::class_<Trainer::Options>(module, "Options")
      .def(nb::init<std::string, std::string, float, int64_t, Names, std::optional<LoraOptions>, uint64_t>(), nb::arg(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg());
  nb::class_<Trainer::UserGroup>(module, "UserGroup").def(nb::init<std::string, std::set<std::string>>());
  nb::class_<Trainer::Moments>(module, "Moments")
      .def(nb::init<int64_t, std::vector<Tensor>>())
      .def_ro("updates", &Trainer::Moments::updates)
      .def_ro("values", &Trainer::Moments::values);
  nb::class_<Trainer>(module, "Trainer")
      .def(nb::init<std::string, Trainer::Options, Group>(), WithoutGil())
      .def("add_graph", &Trainer::add_graph, WithoutGil())
      .def("make_optimizer", &Trainer::make_optimizer, WithoutGil())
      .def("set_roles", &Trainer::set_roles, WithoutGil())
      .def(
          "step",
          [](Trainer& self, size_t graph, const std::vector<Tensor>& batch, const std::vector<GroupSettings>& settings,
             uintptr_t stream) { self.step(graph, batch, settings, stream_at(stream)); },
          WithoutGil())
      .def(
          "infer",
          [](Trainer& self, size_t graph, const std::vector<Tensor>& batch, uintptr_t stream) {
            return self.infer(graph, batch, stream_at(stream));
          },
          WithoutGil())
      .def("status", &Trainer::status, WithoutGil())
      .def("weights", &Trainer::weights, WithoutGil())
      .def("moments", &Trainer::moments, WithoutGil())
      .def("save", &Trainer::save, WithoutGil())
      .def("save_adapters", &Trainer::save_adapters, WithoutGil())
      .def("restore", &Trainer::restore, WithoutGil())
      .def("take_messages", &Trainer::take_messages);
}

void bind_conversion(nb::module_& module) {
  using Batches = const std::vector<OnnxBatch>&;
  nb::class_<OnnxChange>(module, "Change")
      .def_ro("node", &OnnxChange::node)
      .def_ro("layer", &OnnxChange::layer)
      .def_ro("reason", &OnnxChange::reason)
      .def("__repr__", [](const OnnxChange& change) { return change.description() + ": " + change.reason; });
  nb::class_<Conversion>(module, "Conversion")
      .def_ro("fp16_share", &Conversion::share)
      .def_ro("error", &Conversion::error)
      .def_ro("held_back_error", &Conversion::held_back_error)
      .def_ro("rescaled", &Conversion::rescaled)
      .def_ro("widened", &Conversion::widened)
      .def_ro("mended", &Conversion::mended);
  module.def(
      "convert",
      [](const std::string& file, Batches batches, const std::string& out, const std::string& precision,
         double tolerance) { return convert_onnx(file, batches, out, {parse_precision(precision), tolerance}); },
      WithoutGil());
  module.def(
      "judge",
      [](const std::string& file, Batches batches, const std::string& precision, double tolerance) {
        const OnnxNumerics numerics = measure_numerics(file, batches, {parse_precision(precision), tolerance});
        return std::pair(numerics.is_safe(), numerics.verdict());
      },
      WithoutGil());
}

int run_with_arguments(const std::vector<nb::bytes>& arguments) {
  std::vector<const char*> pointers;
  std::ranges::transform(arguments, std::back_inserter(pointers), &nb::bytes::c_str);
  const nb::gil_scoped_release released;
  return run_program(static_cast<int>(pointers.size()), pointers.data());
}

}  // namespace
}  // namespace mezzo

NB_MODULE(_native, module) {
  // A trainer that a traceback or a global still holds at exit is no leak.
  nb::set_leak_warnings(false);
  module.attr("version") = MEZZO_VERSION;
  module.def("run_program", mezzo::run_with_arguments);
  mezzo::bind_errors(module);
  mezzo::bind_trainer(module);
  mezzo::bind_conversion(module);
}
