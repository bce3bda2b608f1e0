// The Python module `whimbrel._native`: the runtime's classes, then each op family's bindings.
#include "bindings/cpu.h"
#include "ops/lora.h"
#include "ops/recurrent.h"
#include "runtime/mapped_file.h"

namespace whimbrel {
namespace {

constexpr int kMaxThreads = 1024;

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const Isa& isa : supported_isas()) names.push_back(isa.name());
  return names;
}

void construct(Cpu* cpu, const std::string& name, int threads, bool exact) {
  const auto isas = supported_isas();
  const auto isa = std::ranges::find_if(isas, [&](Isa each) { return name == each.name(); });
  require(isa != isas.end(), "this machine lacks that instruction set");
  require(threads >= 1 && threads <= kMaxThreads, "the thread count is out of range");
  new (cpu) Cpu(*isa, threads, exact);
}

void start_recording(Cpu& cpu) {
  require(!cpu.recording, "a recording is already being made");
  cpu.recorded->reclaim();
  cpu.recording = Recording{{}, cpu.recorded};
}

Recording stop_recording(Cpu& cpu) {
  require(cpu.recording.has_value(), "no recording is being made");
  return *std::exchange(cpu.recording, std::nullopt);
}

// Returns the launches so far, and continues in a new recording.
Recording cut_recording(Cpu& cpu) {
  require(cpu.recording.has_value(), "no recording is being made");
  return std::exchange(*cpu.recording, Recording{{}, cpu.recorded});
}

Result<const uint8_t> map_file(const MappedFile& file, size_t offset, size_t length) {
  Buffer bytes = file.map(offset, length);
  if (!bytes) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  return wrap<const uint8_t>(std::move(bytes), {length});
}

void bind(nb::module_& module) {
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("isas", isa_names);
  nb::enum_<Element>(module, "Element")
      .value("float32", Element::kFloat32)
      .value("float16", Element::kFloat16)
      .value("bfloat16", Element::kBFloat16)
      .value("float8_e4m3fn", Element::kFloat8);
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::init<int>())
      .def("map", map_file)
      .def_prop_ro("failed", &MappedFile::failed);
  nb::class_<Recording>(module, "Recording");

  nb::class_<Cpu> cpu(module, "Cpu");
  cpu.def("__init__", construct, "isa"_a, "threads"_a, "exact"_a)
      .def("stop", [](Cpu& self) { self.pool.stop(); })
      .def("free_scratch", &Cpu::free_scratch)
      .def_prop_ro("multiplies_bfloats",
                   [](const Cpu& self) { return self.isa.multiplies_bfloats; })
      .def("start_recording", start_recording)
      .def("cut_recording", cut_recording)
      .def("stop_recording", stop_recording)
      .def("replay", [](Cpu& self, const Recording& recording) { self.run(recording.launches); });
  bind_tensor(cpu);
  bind_norm(cpu);
  bind_activation(cpu);
  bind_linear(module, cpu);
  bind_attention(module, cpu);
  bind_lora(module, cpu);
  bind_mla(cpu);
  bind_indexer(cpu);
  bind_recurrent(cpu);
  bind_hyper_connection(cpu);
  bind_moe(cpu);
  bind_sampling(cpu);
  bind_speculation(cpu);
  bind_all_reduce(module, cpu);
}

}  // namespace
}  // namespace whimbrel

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // an engine that is alive at exit is no leak
  whimbrel::bind(module);
}
