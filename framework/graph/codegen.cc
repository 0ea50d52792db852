#include "mezzo/framework/graph/codegen.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstring>

#include "mezzo/framework/tensor/elements.h"
#include "mezzo/framework/tensor/tensor_impl.h"

namespace mezzo {
namespace {

std::string_view type_in_source(DType dtype) {
  return dtype == DType::kFloat32 ? "Fp32" : dtype == DType::kFloat16 ? "Fp16" : "Bf16";
}

// Index n is `i<n>`, which is negative where it has no place. Value n is `v<n>`.
class CudaWriter {
 public:
  explicit CudaWriter(const Program& program) : program_(program) {
    for (size_t i = 1; i < program.indices.size(); ++i) write_index(i);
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
  std::string whole(int64_t value) { return argument("int", static_cast<int>(value)); }

  bool is_in_pairs(const Program::Index& index) const { return program_.pack > 1 && index.is_in_pairs(); }
  bool starts_pairs(const Program::Index& index) const {
    return is_in_pairs(index) && program_.indices[index.parent].pair_step == 0;
  }

  void write_index(size_t number) {
    const Program::Index& index = program_.indices[number];
    std::string steps;
    if (starts_pairs(index)) {
      steps = "place = rest / 2; ";
    } else if (const auto& window = index.window) {
      const std::string row = argument("Divisor", Divisor(window->row));
      const std::string begin = whole(window->begin);
      steps = fmt::format(
          "const int column = {0}.split(rest) - {1}; place = column >= 0 && column < {2} ? rest * {2} + column : -1; ",
          row, begin, whole(window->end - window->begin));
    } else if (index.offset != 0) {
      steps = fmt::format("place = {}; ", whole(index.offset));
    }
    for (const auto& [size, stride] : index.axes) {
      const std::string digit =
          &size == &index.axes.back().size ? "rest" : argument("Divisor", Divisor(size)) + ".split(rest)";
      steps += fmt::format("place += {} * {}; ", digit, stride <= 1 ? std::to_string(stride) : whole(stride));
    }
    indices_ +=
        fmt::format("const int i{} = [&] {{ int rest = i{}, place = 0; {}return {}place; }}();\n", number, index.parent,
                    steps, program_.indices[index.parent].has_gaps ? fmt::format("i{} < 0 ? -1 : ", index.parent) : "");
  }

  void write_value(size_t number) {
    using Kind = Program::Value::Kind;
    const Program::Value& value = program_.values[number];
    const Program::Index& index = program_.indices[value.index];
    if (value.kind == Kind::kLoad) return write_load(number, value, index);
    if (value.kind == Kind::kMap) return write_map(number, value, index);
    if (value.kind == Kind::kDraw) {
      const std::string key = argument("const uint64_t*", own_address(value.tensor));
      use_ += fmt::format("const auto v{} = draw<N>(*{}, {}, i{}, {});\n", number, key, argument("float", value.rule.b),
                          value.index, index.is_uniform ? 0 : 1);
      return;
    }
    use_ += fmt::format("Words<{}, N> v{}{{}};\n", type_in_source(value.dtype), number);
    for (size_t part = 0; part < value.operands.size(); ++part) {
      const Program::Index& window = program_.indices[value.windows[part]];
      const std::string own = fmt::format("v{}", value.operands[part]);
      use_ += fmt::format(
          "if (i{} >= 0) v{} = {};\n", value.windows[part], number,
          starts_pairs(window) ? fmt::format("with_every_other<{}>(v{}, {})", window.window->begin, number, own) : own);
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
    const std::string function =
        index.is_uniform     ? fmt::format("load_one<{}, N>", type)
        : is_in_pairs(index) ? fmt::format("load_for_pairs<{}, N, {}, {:d}>", type, index.pair_step, index.is_odd)
                             : fmt::format("load<{}, N>", type);
    std::string load =
        fmt::format("{}({}, i{})", function, argument("const char*", own_address(value.tensor)), value.index);
    if (index.has_gaps) load = fmt::format("i{} < 0 ? Words<{}, N>{{}} : {}", value.index, type, load);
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
    if (const std::optional<PairOp> pairs = as_pair_op(value)) {
      const auto halves = [&](int which) {
        return value.operands[which] >= 0 ? fmt::format("v{}", value.operands[which])
                                          : fmt::format("narrow<{}, N>({})", type, b);
      };
      result = fmt::format("apply_to_pairs<{}, N, Op({})>({}, {})", type, static_cast<int>(pairs->op),
                           halves(pairs->first), halves(pairs->second));
    }
    if (value.is_cast) result = fmt::format("narrow<{}, N>({})", type, a);
    // A warp that lies outside a window skips its work.
    use_ += index.has_gaps ? fmt::format("Words<{0}, N> v{1}{{}};\nif (i{2} >= 0) v{1} = {3};\n", type, number,
                                         value.index, result)
                           : fmt::format("const auto v{} = {};\n", number, result);
    if (!value.watch) return;
    const auto& [checks_a, checks_b, makes_mask, adds_mask_a, adds_mask_b] = *value.watch;
    use_ += fmt::format("overflows |= {}sees<N, {}>({{{}, {}, {}, {}, {}}}, {}, {}, v{});\n",
                        index.has_gaps ? fmt::format("i{} >= 0 && ", value.index) : "", op, checks_a, checks_b,
                        makes_mask, adds_mask_a, adds_mask_b, a, b, number);
  }

  const Program& program_;
  std::vector<GeneratedKernel::Argument> arguments_;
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
