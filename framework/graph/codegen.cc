#include "mezzo/framework/graph/codegen.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>
#include <map>

#include "mezzo/framework/graph/index_algebra.h"
#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

std::string_view type_in_source(DType dtype) {
  return dtype == DType::kFloat32 ? "Fp32" : dtype == DType::kFloat16 ? "Fp16" : "Bf16";
}

// Index n is `i<n>`, and if it has gaps, `in<n>` is whether it has a place. Variable n is `x<n>`, and value n `v<n>`.
class CudaWriter {
 public:
  explicit CudaWriter(const Program& program) : program_(program) {
    write_indices(in_closed_form(program));
    for (size_t i = 0; i < program.values.size(); ++i) write_value(i);
    for (const Program::Store& store : program.stores)
      use_ += fmt::format("store({}, i0, v{});\n", argument("char*", own_address(store.memory)), store.value);
    for (size_t i = 0; i < program.terms.size(); ++i)
      use_ += fmt::format("add_to<N>(sums[{}], v{});\n", i, program.terms[i]);
    if (!program.checked.empty())
      use_ += fmt::format("{}.raise_if(overflows);\n", argument("OverflowFlag", overflow_flag(program.device)));
  }

  GeneratedKernel take() {
    // A GPU's memory is kept busy by some 32 bytes in flight for each thread.
    const bool has_sums = !program_.terms.empty();
    const int depth = streamed_bytes_ >= 32 ? 1 : program_.pack == 8 || streamed_bytes_ >= 16 ? 2 : 4;
    const std::string_view schedule = !has_sums            ? "without_sums"
                                      : program_.width > 1 ? "with_column_sums"
                                                           : "with_row_sums";
    return {fmt::format(R"(#include "mezzo/framework/graph/generated.cuh"
using namespace mezzo;
extern "C" __global__ void __launch_bounds__(kBlockThreads) {0}(const KernelSchedule schedule{1}) {{
constexpr int N = {2};
struct Loaded {{
{3}}};
await_inputs();
{10}const auto prepare = [&](int i0) {{
{4}{11}}};
const auto fetch = [&](Loaded& loaded, int i0) {{
{4}{5}}};
const auto use = [&](const Loaded& loaded, int i0, Lanes<N>* sums) {{
{4}bool overflows = false;
{6}}};
{7}<N, {8}, {9}, Loaded>(schedule, prepare, fetch, use);
}}
)",
                        kGeneratedName, parameters_, program_.pack, members_, indices_, fetch_, use_, schedule, depth,
                        program_.terms.size(), held_, prepare_),
            std::move(arguments_), depth};
  }

 private:
  template <class T>
  std::string argument(std::string_view type, const T& value) {
    static_assert(sizeof value <= sizeof(GeneratedKernel::Argument));
    std::string name = fmt::format("p{}", arguments_.size());
    std::memcpy(arguments_.emplace_back().data(), static_cast<const void*>(&value), sizeof value);
    parameters_ += fmt::format(", {} {}", type, name);
    return name;
  }
  std::string whole(int64_t value) { return argument("uint32_t", static_cast<uint32_t>(value)); }

  // Equal terms get the same arguments, so that the compiler computes them once.
  std::string text_of(const QuotientSum::Term& term) {
    if (const auto known = terms_.find(term); known != terms_.end()) return known->second;
    const auto& [variable, divisor, factor] = term;
    std::string text = fmt::format("x{}", variable);
    if (factor != 1) {
      text = text_of({variable, divisor, 1});
      text += " * " + whole(factor);
    } else if (divisor > 1) {
      text = fmt::format("uint32_t({}.quotient({}))", argument("Divisor", Divisor(divisor)), text);
    }
    return terms_[term] = text;
  }
  std::string text_of(const QuotientSum& sum) {
    std::string text;
    for (const QuotientSum::Term& term : sum.terms) text += text_of(term) + " + ";
    return text + whole(sum.offset);  // even 0, so that a tensor's first slice shares its kernel with the others
  }

  void write_indices(const ClosedIndices& closed) {
    for (size_t i = 0; i < closed.variables.size(); ++i)
      indices_ += fmt::format("const uint32_t x{} = {};\n", i, i == 0 ? "i0" : text_of(closed.variables[i].value));
    for (size_t i = 1; i < closed.indices.size(); ++i) {
      const auto& [place, column] = closed.indices[i];
      indices_ += fmt::format("const int i{} = {};\n", i, text_of(place));
      const Program::Index& index = program_.indices[i];
      if (!index.has_gaps) continue;
      indices_ +=
          fmt::format("const bool in{} = {} && {};\n", i,
                      program_.indices[index.parent].has_gaps ? fmt::format("in{}", index.parent) : "true",
                      column ? fmt::format("x{} < {}", *column, whole(closed.variables[*column].bound)) : "true");
    }
  }

  void write_value(size_t number) {
    using Kind = Program::Value::Kind;
    const Program::Value& value = program_.values[number];
    const Program::Index& index = program_.indices[value.index];
    if (value.kind == Kind::kLoad) return write_load(number, value, index);
    if (value.kind == Kind::kMap) return write_map(number, value, index);
    if (value.kind == Kind::kDraw) {
      const std::string key = argument("const uint64_t*", own_address(value.tensor));
      use_ += fmt::format("const auto v{} = draw<N, {}>(*{}, {}, i{});\n", number, index.is_uniform, key,
                          argument("float", value.rule.b), value.index);
      return;
    }
    use_ += fmt::format("Words<{}, N> v{}{{}};\n", type_in_source(value.dtype), number);
    for (size_t part = 0; part < value.operands.size(); ++part) {
      const Program::Index& window = program_.indices[value.windows[part]];
      const std::string own = fmt::format("v{}", value.operands[part]);
      use_ += fmt::format("if (in{}) v{} = {};\n", value.windows[part], number,
                          program_.starts_pairs(window)
                              ? fmt::format("with_every_other<{}>(v{}, {})", window.window->begin, number, own)
                              : own);
    }
  }

  // A thread that sums columns stays with them, and within one group.
  bool is_same_down_columns(const Program::Index& index) const {
    if (program_.terms.empty() || program_.width == 1 || index.parent != 0) return false;
    int64_t inner = 1;
    for (const auto& [size, stride] : index.axes) {
      if (stride == 0 && program_.width % inner == 0 && inner * size % (program_.width * program_.rows()) == 0)
        return true;
      inner *= size;
    }
    return false;
  }

  // What repeats is mostly in L1, so it takes no registers while the other loads are in flight.
  void write_load(size_t number, const Program::Value& value, const Program::Index& index) {
    const std::string_view type = type_in_source(value.dtype);
    const std::string function = index.is_uniform              ? fmt::format("load_one<{}, N>", type)
                                 : program_.is_in_pairs(index) ? fmt::format("load_for_pairs<{}, N, {}, {:d}>", type,
                                                                             index.pair_step, index.is_odd)
                                                               : fmt::format("load<{}, N>", type);
    std::string load =
        fmt::format("{}({}, i{})", function, argument("const char*", own_address(value.tensor)), value.index);
    if (index.has_gaps) load = fmt::format("in{} ? {} : Words<{}, N>{{}}", value.index, load, type);
    if (is_same_down_columns(index)) {
      held_ += fmt::format("Words<{}, N> v{};\n", type, number);
      prepare_ += fmt::format("v{} = {};\n", number, load);
      return;
    }
    if (!index.repeats) {
      members_ += fmt::format("Words<{}, N> v{};\n", type, number);
      fetch_ += fmt::format("loaded.v{} = {};\n", number, load);
      streamed_bytes_ += program_.pack * size_of(value.dtype) / (index.has_gaps ? 2 : 1);
    }
    use_ += fmt::format("const auto v{} = {};\n", number, index.repeats ? load : fmt::format("loaded.v{}", number));
  }

  // With the numbers of its two operands.
  struct PairOp {
    Op op;
    int first;
    int second;
  };
  // If it is one sum, difference or product, of tensors of its own half type or with a constant that this holds
  // exactly.
  std::optional<PairOp> as_pair_op(const Program::Value& value) const {
    const MapRule& rule = value.rule;
    const bool multiplies = rule.op == Op::kMultiply || rule.op == Op::kScale;
    const bool adds = (rule.op == Op::kAdd || rule.op == Op::kSubtract) && rule.result == MapResult::kValue;
    const PairOp pairs{multiplies ? Op::kMultiply : rule.op, rule.result == MapResult::kValue ? 0 : 2,
                       rule.result == MapResult::kGradientOfB ? 0 : 1};
    float constant = rule.b;
    Elements(value.dtype).round({&constant, 1});
    const auto fits = [&](int which) {
      const int operand = value.operands[which];
      return operand >= 0 ? program_.values[operand].dtype == value.dtype : which == 1 && constant == rule.b;
    };
    return (multiplies || adds) && is_half(value.dtype) && fits(pairs.first) && fits(pairs.second)
               ? std::optional(pairs)
               : std::nullopt;
  }

  void write_map(size_t number, const Program::Value& value, const Program::Index& index) {
    const MapRule& rule = value.rule;
    const std::string c = argument("float", rule.c);
    const auto operand = [&](int which, const std::string& constant) {
      return value.operands[which] >= 0 ? fmt::format("v{}", value.operands[which])
                                        : fmt::format("constant<N>({})", constant);
    };
    const std::string a = operand(0, "0");
    const std::string b = operand(1, argument("float", rule.b));
    const std::string op = fmt::format("Op({})", static_cast<int>(rule.op));
    const std::string_view type = type_in_source(value.dtype);
    std::string result = fmt::format("apply<{}, N, {}, MapResult({})>({}, {}, {}, {})", type, op,
                                     static_cast<int>(rule.result), a, b, operand(2, c), c);
    const std::optional<PairOp> pairs = as_pair_op(value);
    if (pairs) {
      const auto halves = [&](int which) {
        return value.operands[which] >= 0 ? fmt::format("v{}", value.operands[which])
                                          : fmt::format("narrow<{}, N>({})", type, b);
      };
      result = fmt::format("apply_to_pairs<{}, N, Op({})>({}, {})", type, static_cast<int>(pairs->op),
                           halves(pairs->first), halves(pairs->second));
    }
    if (value.is_cast) result = fmt::format("narrow<{}, N>({})", type, a);
    // A warp that lies outside a window skips its work, unless asking costs as much.
    use_ += index.has_gaps && !pairs
                ? fmt::format("Words<{0}, N> v{1}{{}};\nif (in{2}) v{1} = {3};\n", type, number, value.index, result)
                : fmt::format("const auto v{} = {};\n", number, result);
    if (!value.watch) return;
    const auto& [checks_a, checks_b, makes_mask, adds_mask_a, adds_mask_b] = *value.watch;
    use_ += fmt::format("overflows |= {}sees<N, {}>({{{}, {}, {}, {}, {}}}, {}, {}, v{});\n",
                        index.has_gaps ? fmt::format("in{} && ", value.index) : "", op, checks_a, checks_b, makes_mask,
                        adds_mask_a, adds_mask_b, a, b, number);
  }

  const Program& program_;
  std::vector<GeneratedKernel::Argument> arguments_;
  std::map<QuotientSum::Term, std::string> terms_;
  int64_t streamed_bytes_ = 0;  // for each pack
  std::string parameters_;
  std::string members_;
  std::string indices_;
  std::string held_;
  std::string prepare_;
  std::string fetch_;
  std::string use_;
};

}  // namespace

GeneratedKernel generate_cuda(const Program& program) { return CudaWriter(program).take(); }

}  // namespace mezzo
