#include "bindings/cpu.h"
#include "runtime/mapped_file.h"

namespace whimbrel {
namespace {

Result<const uint8_t> map(const MappedFile& file, size_t offset, size_t length) {
  Buffer bytes = file.map(offset, length);
  if (!bytes) {
    PyErr_SetFromErrno(PyExc_OSError);
    throw nb::python_error();
  }
  return wrap<const uint8_t>(std::move(bytes), {length});
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::class_<MappedFile>(module, "MappedFile")
      .def(nb::init<int>())
      .def("map", map)
      .def_prop_ro("failed", &MappedFile::failed);
}

}  // namespace whimbrel
