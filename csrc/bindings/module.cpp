#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/cpu.h"
#include "runtime/isa.h"

namespace whimbrel {
namespace {

using namespace nb::literals;

constexpr int kMaxThreads = 1024;

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const Isa& isa : supported_isas()) names.push_back(isa.name);
  return names;
}

void construct(Cpu* cpu, const std::string& name, int threads, bool exact) {
  const auto& isas = supported_isas();
  const auto isa = std::ranges::find(isas, name, &Isa::name);
  require(isa != isas.end(), "this machine lacks that instruction set");
  require(threads >= 1 && threads <= kMaxThreads, "the thread count is out of range");
  new (cpu) Cpu(*isa->kernels, threads, exact);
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

// Hands out the launches so far, and goes on recording.
Recording cut_recording(Cpu& cpu) {
  require(cpu.recording.has_value(), "no recording is being made");
  return std::exchange(*cpu.recording, Recording{{}, cpu.recorded});
}

void probe_memory(Cpu& cpu, const Array<const uint8_t, 1>& data, int streams) {
  const int tasks = 8 * cpu.pool.threads();  // so that a slow thread's share goes to the others
  require(data.stride(0) == 1 && data.size() / tasks >= 1 << 16, "data is too small to time");
  require(streams == 1 || streams == 4 || streams == 16, "streams must be 1, 4 or 16");
  const auto* bytes = reinterpret_cast<const std::byte*>(data.data());
  cpu.submit(cpu.kernels.probe, {bytes, data.size() / tasks, streams, {}, 0}, tasks, kLine);
}

void probe_arithmetic(Cpu& cpu, Arithmetic arithmetic, int64_t operations) {
  require(arithmetic != Arithmetic::kBFloat16 || cpu.kernels.multiplies_bfloats,
          "this machine has no BF16 products");
  const int tasks = cpu.pool.threads();
  cpu.submit(cpu.kernels.probe, {nullptr, 0, 0, arithmetic, operations / tasks}, tasks, 16 * kLine);
}

void bind(nb::module_& module) {
  module.attr("MAX_THREADS") = kMaxThreads;
  module.def("isas", isa_names);
  nb::enum_<Element>(module, "Element")
      .value("float32", Element::kFloat32)
      .value("float16", Element::kFloat16)
      .value("bfloat16", Element::kBFloat16)
      .value("float8_e4m3fn", Element::kFloat8);
  nb::enum_<Arithmetic>(module, "Arithmetic")
      .value("float32", Arithmetic::kFloat32)
      .value("bfloat16", Arithmetic::kBFloat16)
      .value("int8", Arithmetic::kInt8);
  nb::class_<Recording>(module, "Recording");

  nb::class_<Cpu> cpu(module, "Cpu");
  cpu.def("__init__", construct, "isa"_a, "threads"_a, "exact"_a)
      .def("stop", [](Cpu& self) { self.pool.stop(); })
      .def("start_recording", start_recording)
      .def("cut_recording", cut_recording)
      .def("stop_recording", stop_recording)
      .def("replay", [](Cpu& self, const Recording& recording) { self.run(recording.launches); })
      .def("probe_memory", probe_memory)
      .def("probe_arithmetic", probe_arithmetic);
  bind_files(module);
  bind_weights(module, cpu);
  bind_products(cpu);
  bind_attention(module, cpu);
  bind_rowwise(cpu);
  bind_entries(cpu);
  bind_latent(cpu);
  bind_streams(cpu);
  bind_sampling(cpu);
  bind_trees(cpu);
}

}  // namespace
}  // namespace whimbrel

NB_MODULE(_native, module) {
  nanobind::set_leak_warnings(false);  // an engine that is alive at exit is no leak
  whimbrel::bind(module);
}
