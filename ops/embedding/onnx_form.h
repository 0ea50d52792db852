#pragma once

#include "mezzo/framework/trace/trace.h"

namespace mezzo::onnx_form {

inline Trace::Value embedding(Trace& trace, const Tensor&, const Tensor& ids, const Tensor& table) {
  return trace.add("Gather", {trace.of(table), trace.of(ids)});
}

}  // namespace mezzo::onnx_form
