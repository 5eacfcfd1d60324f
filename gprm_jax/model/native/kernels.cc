// The functions that XLA calls. `__init__.py` and `../attention/native.py` give their arguments.
#include "forest.h"
#include "matmul.h"
#include "paged.h"

using Array = ffi::Buffer<ffi::F32>;
using Lengths = ffi::BufferR1<ffi::S32>;

static auto on_heads() {  // q, k and v
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<Heads>().Arg<Heads>().Arg<Heads>();
}
static auto on_weights() {
  auto batch = ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR3<ffi::F32>>();
  return std::move(batch).Arg<Lengths>().RemainingArgs().RemainingRets();
}

static ffi::Error leave_untouched(Output) { return ffi::Error::Success(); }

XLA_FFI_DEFINE_HANDLER_SYMBOL(gprm_empty, leave_untouched, ffi::Ffi::Bind().Ret<Array>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(gprm_multiply_float32, multiply<ffi::F32>, on_weights());
XLA_FFI_DEFINE_HANDLER_SYMBOL(gprm_multiply_bfloat16, multiply<ffi::BF16>, on_weights());
XLA_FFI_DEFINE_HANDLER_SYMBOL(gprm_multiply_int8, multiply<ffi::S8>, on_weights());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gprm_matmul, matmul,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR2<ffi::F32>>()
        .Arg<ffi::BufferR2<ffi::F32>>().Ret<Array>().Attr<bool>("a_transposed")
        .Attr<bool>("b_transposed"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gprm_paged, paged,
    on_heads().Arg<Heads>().Arg<Lengths>().Arg<Table>().Ret<Array>().Ret<Array>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gprm_forest_forward, forest_forward, on_heads().Arg<Table>().Ret<Array>().Ret<Array>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    gprm_forest_backward, forest_backward,
    on_heads().Arg<Table>().Arg<Heads>().Arg<ffi::BufferR3<ffi::F32>>().Arg<Heads>()
        .Ret<Array>().Ret<Array>().Ret<Array>());
