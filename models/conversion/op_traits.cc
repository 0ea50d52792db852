#include "mezzo/models/conversion/op_traits.h"

#include <absl/strings/str_split.h>
#include <algorithm>
#include <set>

#include "mezzo/framework/numerics/histogram.h"

namespace mezzo {

namespace {

constexpr std::string_view kOfSequences =
    "SplitToSequence SequenceEmpty SequenceConstruct SequenceAt SequenceInsert ConcatFromSequence";

// An op that has no row follows its inputs' type, and takes no scale.
constexpr auto kTraits = [] {
  using enum Scaling;
  return std::to_array<std::pair<std::string_view, OpTraits>>({
      {"Reshape Flatten Squeeze Unsqueeze Transpose Expand Concat Split Slice Tile Pad Identity .Detach Where Gather "
       "GatherElements GatherND DepthToSpace SpaceToDepth Trilu Cast",
       {Op::kConcatenate, kSame, kAnyCount, true}},
      {kOfSequences, {Op::kConcatenate, kSame, kAnyCount, true}},
      {"Dropout CastLike", {Op::kDropout, kSame, 1, true}},
      {"Add Sub Sum Mean Max Min Neg Abs Relu LeakyRelu Clip MaxPool AveragePool GlobalMaxPool GlobalAveragePool "
       "ReduceMax "
       "ReduceMin Equal Greater GreaterOrEqual Less LessOrEqual ArgMax ArgMin TopK IsNaN ScatterND ScatterElements",
       {Op::kAdd, kSame}},
      {"Resize Upsample GridSample", {Op::kAvgPool, kSame, 1}},
      {"Mul", {Op::kMultiply, kProduct}},
      {"Div", {Op::kDivide, kQuotient}},
      {"Sqrt", {Op::kSqrt, kPower}},
      {"MatMul Gemm Conv ConvTranspose Einsum", {Op::kMatmul, kProduct}},
      {"Attention", {Op::kAttention, kAttention}},
      {"LSTM GRU RNN", {Op::kLstm}},
      {"LayerNormalization RMSNormalization GroupNormalization InstanceNormalization", {Op::kLayerNorm, kNorm}},
      {"BatchNormalization", {Op::kBatchNorm, kBatchNorm}},
      {"ReduceSum ReduceMean ReduceL1 ReduceL2 CumSum", {Op::kSum, kSame}},
      {"Pow Reciprocal ReduceSumSquare", {Op::kPow, kPower}},
      {"LpNormalization", {Op::kPow, kNorm}},
      {"Softmax LogSoftmax Exp Log Sinh Cosh LRN ReduceProd ReduceLogSum ReduceLogSumExp SoftmaxCrossEntropyLoss "
       "NegativeLogLikelihoodLoss",
       {Op::kSoftmax}},
  });
}();

// The product of the sizes of the axes that it sums over.
double terms_of_einsum(const OnnxNode& node, const OnnxValues& inputs) {
  const std::string equation = replaced(node.attribute("equation")->text(), " ", "");
  const std::pair<std::string, std::string> sides = absl::StrSplit(equation, "->");
  const std::vector<std::string> operands = absl::StrSplit(sides.first, ',');
  std::map<char, int64_t> summed;
  for (size_t i = 0; i < operands.size(); ++i) {
    const std::string& labels = operands[i];
    for (size_t place = 0; place < labels.size(); ++place) {
      const bool is_kept = equation.find("->") != std::string::npos
                               ? sides.second.find(labels[place]) != std::string::npos
                               : std::ranges::count(sides.first, labels[place]) == 1;
      const auto axis = static_cast<int64_t>(place) - (place > labels.find('.') ? std::ssize(labels) : 0);
      if (labels[place] != '.' && !is_kept) summed[labels[place]] = inputs[i].size(axis);
    }
  }
  double terms = 1;
  for (const auto& [label, size] : summed) terms *= static_cast<double>(size);
  return terms;
}

}  // namespace

const OpTraits& traits_of(const OnnxNode& node) {
  static const OpTraits kOther;
  static const auto by_op = [] {
    std::map<std::string_view, OpTraits> all;
    for (const auto& [ops, traits] : kTraits) {
      for (const std::string_view op : absl::StrSplit(ops, ' ')) all[op] = traits;
    }
    return all;
  }();
  const auto found = by_op.find(node.op);
  return found != by_op.end() ? found->second : kOther;
}

bool may_have_type(const OnnxNode& node, DType half) {
  // A sequence cannot be cast, and a grid's coordinates need all their bits.
  static const std::set<std::string_view> kOnlyWide = {"Range", "Celu",   "IsInf",          "GridSample",
                                                       "If",    "OneHot", "ConstantOfShape"};
  static const std::set<std::string_view> kNotInBf16 = {"Einsum", "TopK", "Upsample"};
  const bool gives_statistics =
      node.op == "LayerNormalization" && std::ranges::count_if(node.outputs, [](int value) { return value >= 0; }) > 1;
  return !kOnlyWide.contains(node.op) && node.op.find("Sequence") == std::string::npos &&
         !node.op.starts_with("Random") && node.written->op() != "If" && !gives_statistics &&
         (half != DType::kBFloat16 || !kNotInBf16.contains(node.op));
}

double multiplications_of(const OnnxNode& node, const OnnxValues& inputs, const OnnxValues& outputs) {
  if (!traits_of(node).is_low() || inputs[0].numel() == 0 || outputs[0].numel() == 0) return 0;
  const auto count = [](const OnnxValue& value) { return static_cast<double>(value.numel()); };
  const auto size = [&](size_t input, int axis) { return static_cast<double>(inputs[input].size(axis)); };
  if (node.op == "MatMul") return count(outputs[0]) * size(0, -1);
  if (node.op == "Gemm") return count(inputs[0]) * static_cast<double>(outputs[0].size(1));
  if (node.op == "Conv") return count(outputs[0]) * count(inputs[1]) / size(1, 0);
  if (node.op == "ConvTranspose") return count(inputs[0]) * count(inputs[1]) / size(1, 0);
  if (node.op == "Einsum") return count(outputs[0]) * terms_of_einsum(node, inputs);
  // Its second result has all the keys.
  if (node.op == "Attention") return (count(inputs[0]) + count(outputs[0])) * static_cast<double>(outputs[1].size(2));
  return size(0, 0) * size(0, 1) * (count(inputs[1]) + count(inputs[2]));
}

HalfFormat::HalfFormat(Precision precision) : dtype(storage_type(precision)) {
  require(precision == Precision::kFp16 || precision == Precision::kBf16, "the precision must be fp16 or bf16, not {}",
          name_of(precision));
  const bool is_fp16 = precision == Precision::kFp16;
  element = is_fp16 ? onnx::fp16 : onnx::bf16;
  largest = is_fp16 ? kLargestFp16 : 0x1.FEp127;
  smallest_normal = is_fp16 ? 0x1p-14 : 0x1p-126;
  mask = is_fp16 ? -16000 : -1e30F;
}

}  // namespace mezzo
