// What every op family builds on. A family is `ops/NAME.{h,cpp}`, and its large kernels are in
// `ops/NAME/`. Each .cpp under `ops/` is compiled several times:
//
// - once for each ISA, with WHIMBREL_ISA defined as that ISA's namespace, for its SIMD kernels;
// - once without WHIMBREL_ISA and for any processor, for its scalar kernels and Python bindings.
//
// To add an op, declare a struct of its arguments in the header, specialise `kernel` for that
// struct in the first half of the .cpp, and bind a function that passes one to `Cpu::dispatch` in
// the second. `ops/norm.cpp` is a short example. A scalar kernel goes to `Cpu::submit` instead.
#pragma once

#ifdef WHIMBREL_ISA
#include "runtime/isa.h"
#include "simd/floats.h"
#else
#include "bindings/cpu.h"
#include "bindings/params.h"
#endif
